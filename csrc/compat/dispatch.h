// The dispatcher's state in this thread.
#pragma once

#include <ATen/TracerMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

namespace softnpu::compat {

// While one lives, this thread's calls skip those keys. It nests.
using ExcludedKeys = c10::impl::ExcludeDispatchKeyGuard;

// Inside vmap, grad or another transform of torch.func.
inline bool inside_transform() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

// Under torch.jit.trace, but not inside an operator that it has recorded.
inline bool inside_jit_trace() { return at::tracer::impl::is_dispatch_enabled(); }

// Under any tracer, whether its tensors are real or fake.
inline bool inside_trace() {
  using c10::impl::TorchDispatchModeKey;
  using c10::impl::TorchDispatchModeTLS;
  return inside_jit_trace() || TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY) ||
         TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE);
}

}  // namespace softnpu::compat
