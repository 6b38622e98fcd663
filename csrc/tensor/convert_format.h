#pragma once

#include <ATen/core/Tensor.h>

namespace softnpu::tensor {

// A cast that needs a new storage, through the dispatcher. `c0` is 0 for the format's own.
at::Tensor convert_format(const at::Tensor& input, int64_t format, int64_t c0);

// The same view of a copy of a tiled storage in its base format. It is a task, and has no history.
at::Tensor in_base_format(const at::Tensor& tiled);

}  // namespace softnpu::tensor
