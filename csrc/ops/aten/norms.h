// Norms of CPU tensors by our kernels, as a result, its mean and its rstd. They decline or refuse a
// wrong call, and decline dtypes other than float32, float16 and bfloat16.
#pragma once

#include <ATen/core/Tensor.h>

namespace softnpu::ops {

using NormResults = std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>>;

NormResults layer_norm(const at::Tensor& input, c10::IntArrayRef shape,
                       const std::optional<at::Tensor>& weight,
                       const std::optional<at::Tensor>& bias, double epsilon);

NormResults group_norm(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                       const std::optional<at::Tensor>& bias, int64_t batch, int64_t channels,
                       int64_t pixels, int64_t groups, double epsilon);

}  // namespace softnpu::ops
