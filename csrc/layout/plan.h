// The planner: turns any two layouts, strided or tiled, into a copy plan.
#pragma once

#include <functional>

#include "layout/box.h"
#include "layout/format.h"
#include "layout/tiling.h"

namespace softnpu::layout {

// Note [A plan is lazy]: between plain buffers a copy is one box. A tiled side breaks it wherever
// it crosses the edge of a tile, mostly into a few boxes, but a view that wraps over rows can need
// one for each element. So a plan keeps the logical box, and its boxes are made as they are run.
struct CopyPlan {
  Box logical;  // addresses the two logical buffers; its run is 0 if nothing is copied
  Tiling to;    // empty for a plain buffer
  Tiling from;
  int64_t to_item_size = 1;
  int64_t from_item_size = 1;
  bool zeroes_padding = false;
  int padded_while_copying = -1;  // the axis of `to` whose padding goes with the copied boxes

  bool is_one_box() const { return to.empty() && from.empty(); }
};

// Copies the elements of one view to another of the same sizes and item size, and touches nothing
// else. Source strides may be zero. The caller has checked that each view lies in its logical
// buffer, and that the two do not overlap.
CopyPlan plan_copy(const Buffer& to, const View& to_view, const Buffer& from,
                   const View& from_view);

// Converts a whole logical buffer, and zeroes the destination's padding. The two buffers have the
// same base sizes and item size.
CopyPlan plan_cast(const Buffer& to, const Buffer& from);

// Zeroes the padding of a new buffer. The plan reads no source.
CopyPlan plan_padding(const Buffer& buffer);

using BoxVisitor = std::function<void(const Box&)>;

// The simplified boxes of physical bytes that the plan copies.
void for_each_copied_box(const CopyPlan& plan, const BoxVisitor& visit);

// The boxes that the plan zeroes. Their source addresses repeat the destination's.
void for_each_zeroed_box(const CopyPlan& plan, const BoxVisitor& visit);

}  // namespace softnpu::layout
