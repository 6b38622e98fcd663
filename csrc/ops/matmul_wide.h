// The matrix product for a host kernel, where at::matmul would run the CPU's kernel and not ours.
#pragma once

#include <ATen/core/Tensor.h>

namespace softnpu::ops {

// The operands share a floating dtype, or are int8; they have rank 2 or more, broadcast, and may be
// tiled. The result is float32, or int32. Autograd can follow it.
at::Tensor matmul_wide(const at::Tensor& left, const at::Tensor& right);

}  // namespace softnpu::ops
