// RMS norm of CPU tensors by our kernel, for PyTorch's operator and the card's.
#pragma once

#include <ATen/core/Tensor.h>

namespace softnpu::ops {

// The last `axes` dimensions of an input are one row, which `gamma` multiplies if it is defined.
class RmsRows {
 public:
  RmsRows(const at::Tensor& input, int64_t axes, const at::Tensor& gamma);

  // Gives y and rstd, and with an addend the sum.
  std::vector<at::Tensor> normalized(double epsilon, const at::Tensor& addend = {}) const;
  // Of the input, and in float32 of gamma.
  std::vector<at::Tensor> gradients(const at::Tensor& out_gradient, const at::Tensor& rstd) const;

 private:
  at::Tensor input_;
  at::Tensor gamma_;
  c10::IntArrayRef outer_;
  c10::IntArrayRef inner_;
};

}  // namespace softnpu::ops
