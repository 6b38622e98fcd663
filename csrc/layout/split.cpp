// A tiled buffer turns a logical position into an address by writing it in a mixed radix and giving
// each digit a stride. A box stays linear through one digit if adding its strides never carries
// into that digit. So the digits are taken one at a time, and the box is cut where it would carry.
#include "layout/split.h"

#include <numeric>

namespace softnpu::layout {
namespace {

enum Side { kTo, kFrom };

struct Digit {
  Side side;
  int64_t unit;    // logical bytes for each step of the digit
  int64_t stride;  // physical bytes for each step
};

using Digits = ShortList<Digit, 16>;

void add_digits(Digits& digits, Side side, const Tiling& tiling, int64_t item_size) {
  if (tiling.empty()) {
    return;
  }
  ShortList<Digit, 8> rising;
  rising.push_back({side, 1, 1});
  const auto add = [&](int64_t count, int64_t unit, int64_t stride) {
    const Digit& below = rising.back();
    const bool continues = unit % below.unit == 0 && stride == unit / below.unit * below.stride;
    if (count > 1 && !continues) {
      rising.push_back({side, unit, stride});
    }
  };
  int64_t unit = item_size;
  for (int i = tiling.size() - 1; i >= 0; --i) {
    const TiledAxis& axis = tiling[i];
    add(std::min(axis.size, axis.tile), unit, axis.inner_stride);
    add(axis.tiles(), unit * axis.tile, axis.tile_stride);
    unit *= axis.size;
  }
  for (int i = rising.size() - 1; i > 0; --i) {
    digits.push_back(rising[i]);
  }
}

// A stride or an offset on both sides. Digits move it from `logical` to `physical`; what is left of
// `logical` after the last one counts single bytes.
struct Offsets {
  std::array<int64_t, 2> logical;
  std::array<int64_t, 2> physical;

  void add(const Offsets& other, int64_t times) {
    for (const Side side : {kTo, kFrom}) {
      logical[side] += other.logical[side] * times;
      physical[side] += other.physical[side] * times;
    }
  }
  int64_t below(const Digit& digit) const { return logical[digit.side] % digit.unit; }
  void take(const Digit& digit) {
    physical[digit.side] += logical[digit.side] / digit.unit * digit.stride;
    logical[digit.side] %= digit.unit;
  }
  int64_t total(Side side) const { return logical[side] + physical[side]; }
};

struct Loop {
  int64_t size;
  Offsets step;
};

struct Nest {
  Offsets start;
  ShortList<Loop, kMaxAxes> loops;

  void resize(int loop, int64_t size) {
    loops[loop].size = size;
    if (size == 1) {
      loops.erase(loop);
    }
  }

  // Removes the first `count` indices of a loop, which has more, and returns them.
  Nest cut(int loop, int64_t count) {
    Nest head = *this;
    head.resize(loop, count);
    start.add(loops[loop].step, count);
    resize(loop, loops[loop].size - count);
    return head;
  }

  // Turns a loop into two, of which the inner has `inner` indices.
  void fold(int loop, int64_t inner) {
    Loop outer = {loops[loop].size / inner, {}};
    outer.step.add(loops[loop].step, inner);
    loops[loop].size = inner;
    loops.push_back(outer);
  }
};

class Splitter {
 public:
  Splitter(const CopyPlan& plan, int64_t padded_row, const BoxVisitor& visit)
      : padded_row_(padded_row), visit_(visit) {
    add_digits(digits_, kTo, plan.to, plan.to_item_size);
    add_digits(digits_, kFrom, plan.from, plan.from_item_size);
  }

  void split(Nest nest, int first_digit) const {
    for (int index = first_digit; index < digits_.size(); ++index) {
      const Digit& digit = digits_[index];
      while (reach(nest, digit) >= digit.unit) {
        if (!fold_periodic_loop(nest, index)) {
          cut_before_carry(nest, index);
        }
      }
      nest.start.take(digit);
      for (Loop& loop : nest.loops) {
        loop.step.take(digit);
      }
    }
    Box box;
    box.to = nest.start.total(kTo);
    box.from = nest.start.total(kFrom);
    box.run = 1;
    box.padded_row = padded_row_;
    for (const Loop& loop : nest.loops) {
      box.axes.push_back({loop.size, loop.step.total(kTo), loop.step.total(kFrom)});
    }
    simplify(box);
    visit_(box);
  }

 private:
  // The largest remainder, modulo the digit's unit, that the nest's offsets can sum to.
  static int64_t reach(const Nest& nest, const Digit& digit) {
    int64_t reach = nest.start.below(digit);
    for (const Loop& loop : nest.loops) {
      reach += loop.step.below(digit) * (loop.size - 1);
    }
    return reach;
  }

  // A long loop repeats its pattern of carries. Whole periods of it become an outer loop that moves
  // in whole units, so the number of boxes does not grow with its length.
  bool fold_periodic_loop(Nest& nest, int index) const {
    const Digit& digit = digits_[index];
    for (int i = 0; i < nest.loops.size(); ++i) {
      const int64_t size = nest.loops[i].size;
      const int64_t step = nest.loops[i].step.below(digit);
      const int64_t period = digit.unit / std::gcd(step, digit.unit);
      if (period == 1 || size / 2 < period) {
        continue;
      }
      const int64_t steps_into_unit = nest.start.below(digit) / step;
      if (digit.unit % step == 0 && steps_into_unit > 0) {
        split(nest.cut(i, period - steps_into_unit), index);  // so that periods are whole tiles
      } else if (size % period != 0) {
        split(nest.cut(i, size - size % period), index);
      } else {
        nest.fold(i, period);
      }
      return true;
    }
    return false;
  }

  // Splits off as much of the coarsest loop as cannot carry, or else its first index.
  void cut_before_carry(Nest& nest, int index) const {
    const Digit& digit = digits_[index];
    const Loop* coarsest = std::ranges::max_element(
        nest.loops, {}, [&](const Loop& loop) { return loop.step.below(digit); });
    const int64_t step = coarsest->step.below(digit);
    const int64_t room = digit.unit - 1 - (reach(nest, digit) - step * (coarsest->size - 1));
    const auto loop = static_cast<int>(coarsest - nest.loops.begin());
    split(nest.cut(loop, std::max<int64_t>(room, 0) / step + 1), index);
  }

  Digits digits_;
  int64_t padded_row_;
  const BoxVisitor& visit_;
};

}  // namespace

void split_at_tiles(const Box& box, const CopyPlan& plan, const BoxVisitor& visit) {
  if (box.run == 0) {
    return;
  }
  Nest nest;
  nest.start = {{box.to, box.from}, {}};
  if (box.run > 1) {
    nest.loops.push_back({box.run, {{1, 1}, {}}});
  }
  for (const Axis& axis : box.axes) {
    nest.loops.push_back({axis.size, {{axis.to, axis.from}, {}}});
  }
  Splitter(plan, box.padded_row, visit).split(nest, 0);
}

}  // namespace softnpu::layout
