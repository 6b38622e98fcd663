// Tensors as the attention kernel sees them.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/attention/attention.h"
#include "ops/elements.h"

namespace softnpu::ops {

// The dimensions, from the last one back, as column, row, head and item. Those that are missing or
// of size 1 repeat. The tensor is plain, and floating or of bytes. An undefined one is left out.
inline kernels::Heads heads_of(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return {};
  }
  const auto stride = [&](int64_t dim) {
    return tensor.dim() < -dim || tensor.size(dim) == 1 ? 0 : tensor.stride(dim);
  };
  return {.data = const_cast<void*>(tensor.const_data_ptr()),
          .type = floating_element(tensor.scalar_type()).value_or(kernels::Element::kInt8),
          .item_stride = stride(-4),
          .head_stride = stride(-3),
          .row_stride = stride(-2),
          .columns = {.stride = stride(-1)}};
}

}  // namespace softnpu::ops
