// Integer division and rounding, for values that are not negative.
// They are always inlined. See Note [No shared code in wide objects].
#pragma once

#include <cstdint>

namespace softnpu {

[[gnu::always_inline]] constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
[[gnu::always_inline]] constexpr int64_t round_up(int64_t a, int64_t b) {
  return ceil_div(a, b) * b;
}
[[gnu::always_inline]] constexpr int64_t round_down(int64_t a, int64_t b) { return a / b * b; }

}  // namespace softnpu
