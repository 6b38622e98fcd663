#pragma once

#include <ATen/core/Tensor.h>

#include "compat/kernels.h"

namespace softnpu::ops {

// For a host kernel's out= form. Returns `out`.
inline at::Tensor copy_into(const at::Tensor& out, const at::Tensor& result) {
  compat::resize_output(out, result.sizes());
  return out.copy_(result);
}

}  // namespace softnpu::ops
