// Tells the checker of a query that its mask leaves nothing to attend to.
#pragma once

#include <cmath>

#include "kernels/attention/attention.h"
#include "runtime/violation.h"

namespace softnpu::ops::npu {

inline bool looks_for_masked_rows(const kernels::Attention& attention) {
  return device::checking() && attention.mask.data != nullptr;
}

// Call it once the kernel has filled in `attention.max`.
inline void report_row_masked_whole(std::string_view op, const kernels::Attention& attention) {
  const kernels::Heads& maxima = attention.max;
  for (int64_t item = 0; item < std::ssize(attention.sequences); ++item) {
    const kernels::Sequence& sequence = attention.sequences[item];
    for (int64_t head = 0; head < attention.heads && sequence.keys > 0; ++head) {
      for (int64_t row = 0; row < sequence.queries; ++row) {
        const int64_t at = item * maxima.item_stride + head * maxima.head_stride +
                           (sequence.first_query + row) * maxima.row_stride;
        if (static_cast<const float*>(maxima.data)[at] == -INFINITY) {
          runtime::violation("row-masked-whole", {.op = op, .argument = "atten_mask"},
                             "hides every key from row ", row, " of sequence ", item);
          return;
        }
      }
    }
  }
}

}  // namespace softnpu::ops::npu
