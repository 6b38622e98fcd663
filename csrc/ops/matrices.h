// Tensors as the matrix kernels see them.
#pragma once

#include <ATen/core/Tensor.h>

#include "compat/tensor.h"
#include "kernels/gemm/matrix.h"

namespace softnpu::ops {

inline bool is_half(c10::ScalarType dtype) {
  return dtype == c10::kHalf || dtype == c10::kBFloat16;
}

// Whether the bytes are the values: no lazy negation, no tensor of implicit zeros.
inline bool holds_its_values(const at::Tensor& tensor) {
  return !tensor.is_neg() && !compat::is_zero_tensor(tensor);
}

// A row-major result for a kernel that runs on the device or on the host, as `operand` shows.
at::Tensor empty_beside(const at::Tensor& operand, c10::IntArrayRef sizes, c10::ScalarType dtype);

// The last three dimensions as batch, rows and columns. Those that are missing or of size 1 repeat.
// The tensor must be plain, and floating, int8 or int32.
kernels::Matrix matrix_of(const at::Tensor& tensor);

// The same for a tensor that is only read. FRACTAL_NZ is read in place if the view keeps to whole
// columns of tiles. Any other tiled view is read from a plain copy.
class MatrixOperand {
 public:
  explicit MatrixOperand(const at::Tensor& tensor);

  const kernels::Matrix& matrix() const { return matrix_; }

 private:
  at::Tensor copy_;
  kernels::Matrix matrix_;
};

}  // namespace softnpu::ops
