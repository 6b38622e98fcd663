// The unit of work of a copy: a nest of loops whose two addresses are linear in the indices.
#pragma once

#include <cstdint>

#include "base/short_list.h"

namespace softnpu::layout {

// Strides are in bytes, and never negative.
struct Axis {
  int64_t size;
  int64_t to;
  int64_t from;
};

// Axes of size 1 are left out, so a count that fits 64 bits needs fewer than this.
inline constexpr int kMaxAxes = 72;

inline constexpr int64_t kMaxPaddedRow = 512;

using Axes = ShortList<Axis, kMaxAxes>;

struct Box {
  int64_t to = 0;  // offsets in bytes
  int64_t from = 0;
  int64_t run = 0;  // bytes that are contiguous on both sides
  // If not 0, the box fills only the start of each tile row that it touches. The rows are this many
  // bytes long, and the rest of each is to be zeroed.
  int64_t padded_row = 0;
  Axes axes;

  int64_t bytes() const {
    int64_t bytes = run;
    for (const Axis& axis : axes) {
      bytes *= axis.size;
    }
    return bytes;
  }
};

// Orders the axes by rising destination stride, joins those that continue each other, and makes the
// run as long as it can be.
void simplify(Box& box);

}  // namespace softnpu::layout
