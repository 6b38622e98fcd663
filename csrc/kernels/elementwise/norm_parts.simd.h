// What the norms share: sums over a row, and their gains as floats.
#pragma once

#include "kernels/elementwise/layers.h"
#include "kernels/scratch.h"
#include "kernels/simd/flat.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// Each lane's sum of term(at) over a row. Blocks keep a long row's rounding error small, and two
// sums in each hide the latency of addition.
template <class Term>
SOFTNPU_INLINE auto lane_sums(int64_t width, const Term& term) {
  using Sum = decltype(term(Whole{0}));
  constexpr int64_t kBlock = 64 * kLanes;
  Sum total{};
  for (int64_t begin = 0; begin < width; begin += kBlock) {
    const int64_t end = lesser(width, begin + kBlock);
    Sum even{};
    Sum odd{};
    int64_t at = begin;
    for (; at + 2 * kLanes <= end; at += 2 * kLanes) {
      even = even + term(Whole{at});
      odd = odd + term(Whole{at + kLanes});
    }
    for_each_vector(at, end, [&](auto rest) { even = even + term(rest); });
    total = total + (even + odd);
  }
  return total;
}

// False if squares have overflowed, or may have underflowed. They are then summed again in float64.
SOFTNPU_INLINE bool is_safe_mean_square(float value) {
  return value > 0x1p-100F && value < __builtin_inff();
}

// How many blocks of rows the gradient of a gain is summed in. That depends on the sizes alone, so
// the result is the same on any number of threads.
SOFTNPU_INLINE int64_t gradient_blocks(int64_t rows, int64_t width) {
  constexpr int64_t kMostBlocks = 32;
  constexpr int64_t kLeastRows = 16;
  return greater(1, lesser(lesser(kMostBlocks, rows / kLeastRows), rows * width / kGrain));
}

// Adds up `count` rows that lie `stride` apart.
inline void add_rows(float* to, const float* from, int64_t count, int64_t stride, int64_t width) {
  for_each_vector(0, width, [=](auto at) {
    Vec total{};
    for (int64_t row = 0; row < count; ++row) {
      total += at.get(from + row * stride);
    }
    at.put(to, total);
  });
}

// A gain or bias as floats. It is `otherwise` throughout if there is none.
class WideGain {
 public:
  WideGain(Gain gain, int64_t width, float otherwise)
      : given_(gain.type == Element::kFloat32 ? static_cast<const float*>(gain.data) : nullptr),
        copy_(Scratch::of_floats(given_ == nullptr ? width : 0)) {
    float* to = copy_.floats();
    if (gain.data == nullptr) {
      for_each_vector(0, width, [=](auto at) { at.put(to, splat(otherwise)); });
    } else if (given_ == nullptr) {
      with_floating_type(gain.type,
                         [&]<class T>(T) { convert(to, static_cast<const T*>(gain.data), width); });
    }
  }

  const float* floats() const { return given_ == nullptr ? copy_.floats() : given_; }

 private:
  const float* given_;
  Scratch copy_;
};

}  // namespace softnpu::kernels::SOFTNPU_ISA
