// Cuts a box into blocks that fit the cache, with long contiguous stretches on both sides.
#pragma once

#include "layout/box.h"

namespace softnpu::layout {

struct BlockShape {
  int64_t bytes;  // the most that a block holds, unless one run is longer
  // The contiguous lengths to aim for. Any room left in the block lengthens the destination's.
  int64_t written_together;
  int64_t read_together;
};

class Blocks {
 public:
  Blocks(const Box& box, const BlockShape& shape);

  const int64_t* extents() const { return extents_.begin(); }
  int64_t count() const;

  // Blocks follow the source's order. Each has the box's axes with smaller sizes, and the first is
  // the largest.
  Box at(int64_t index) const;

 private:
  const Box& box_;
  ShortList<int64_t, kMaxAxes> extents_;
  ShortList<int, kMaxAxes> source_order_;
};

// The stretches of the source that a block reads, as runs in the order of their addresses.
Box source_stretches(const Box& block);

}  // namespace softnpu::layout
