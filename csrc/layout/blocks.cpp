#include "layout/blocks.h"

#include "base/rounding.h"

namespace softnpu::layout {
namespace {

constexpr int64_t kCacheLine = 64;

using Order = ShortList<int, kMaxAxes>;
using Extents = ShortList<int64_t, kMaxAxes>;

// The contiguous bytes of a block, in the source or in the destination.
struct Stretch {
  int64_t bytes;       // its length
  int next_axis = -1;  // the innermost that the block does not yet cover
  bool can_grow = true;
};

Stretch stretch_of(const Box& box, const Extents& extents, const Order& order,
                   int64_t Axis::* stride) {
  Stretch stretch = {box.run};
  for (const int i : order) {
    const Axis& axis = box.axes[i];
    // A gap shorter than a cache line is fetched anyway.
    stretch.can_grow = stretch.can_grow && axis.*stride < stretch.bytes + kCacheLine;
    if (stretch.can_grow) {
      stretch.bytes += axis.*stride * (extents[i] - 1);
    }
    if (extents[i] < axis.size) {
      stretch.next_axis = i;
      return stretch;
    }
  }
  stretch.can_grow = false;
  return stretch;
}

}  // namespace

Blocks::Blocks(const Box& box, const BlockShape& shape) : box_(box) {
  Order order;
  int64_t held = std::max(box.run, box.padded_row);
  for (int i = 0; i < box.axes.size(); ++i) {
    extents_.push_back(box.axes[i].to < box.padded_row ? box.axes[i].size : 1);
    order.push_back(i);
  }
  source_order_ = order;
  // A broadcast axis comes last: covering it fetches nothing new.
  std::ranges::sort(source_order_, {}, [&](int i) {
    return std::pair(static_cast<uint64_t>(box.axes[i].from - 1), i);
  });
  while (true) {
    const Stretch to = stretch_of(box, extents_, order, &Axis::to);
    const Stretch from = stretch_of(box, extents_, source_order_, &Axis::from);
    const bool source_is_short = from.bytes < kCacheLine || from.bytes <= to.bytes / 4;
    const bool source_goes_next =
        from.bytes < shape.read_together && (source_is_short || to.bytes >= shape.written_together);
    const int i =
        from.can_grow && (source_goes_next || !to.can_grow) ? from.next_axis : to.next_axis;
    if (i < 0) {
      break;
    }
    const int64_t grown = std::min(2 * extents_[i], box.axes[i].size);
    if (held / extents_[i] * grown > shape.bytes) {
      break;
    }
    held = held / extents_[i] * grown;
    extents_[i] = grown;
  }
}

int64_t Blocks::count() const {
  int64_t count = 1;
  for (int i = 0; i < extents_.size(); ++i) {
    count *= ceil_div(box_.axes[i].size, extents_[i]);
  }
  return count;
}

Box Blocks::at(int64_t index) const {
  Box block = box_;
  for (const int i : source_order_) {
    Axis& axis = block.axes[i];
    const int64_t blocks = ceil_div(axis.size, extents_[i]);
    const int64_t start = index % blocks * extents_[i];
    index /= blocks;
    block.to += start * axis.to;
    block.from += start * axis.from;
    axis.size = std::min(extents_[i], axis.size - start);
  }
  return block;
}

Box source_stretches(const Box& block) {
  Axes axes = block.axes;
  std::ranges::sort(axes, {}, &Axis::from);
  Box stretches;
  stretches.from = block.from;
  stretches.run = block.run;
  for (const Axis& axis : axes) {
    if (stretches.axes.empty() && axis.from < stretches.run + kCacheLine) {
      stretches.run += axis.from * (axis.size - 1);
    } else {
      stretches.axes.push_back(axis);
    }
  }
  return stretches;
}

}  // namespace softnpu::layout
