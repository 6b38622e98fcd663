#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/element.h"

namespace softnpu::ops {

// The element type of a tensor that is just a flat array of floating values.
std::optional<kernels::Element> flat_element(const at::Tensor& tensor);

// Converts between two floating dtypes if both tensors are plain and contiguous. They have the
// same sizes, and do not overlap.
bool convert_flat(const at::Tensor& to, const at::Tensor& from);

}  // namespace softnpu::ops
