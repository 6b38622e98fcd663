// How scaled_dot_product_attention picks its kernel.
#pragma once

#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>

namespace softnpu::compat {

// The CPU's choice. It reads only metadata, so it serves any device.
inline constexpr auto& choose_attention_on_cpu = at::native::_fused_sdp_choice_cpp;

// Until a device has set one, its attention silently takes the math path.
inline void set_attention_chooser(at::native::fused_sdp_choice_fn choose) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose);
}

}  // namespace softnpu::compat
