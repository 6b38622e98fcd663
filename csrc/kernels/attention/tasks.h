// The pieces that attention is cut into, each for one thread.
#pragma once

#include "base/rounding.h"
#include "kernels/attention/attention.h"

namespace softnpu::kernels {

struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  [[gnu::always_inline]] constexpr int64_t size() const { return end - begin; }
};

// The most rows that are held as floats at a time.
inline constexpr int64_t kHeldRows = 384;

// Runs of keys start at multiples of this, which is whole panels and whole draws of dropout.
inline constexpr int64_t kKeyAlignment = 64;

// Rounds up to whole vectors of the widest instruction set.
[[gnu::always_inline]] constexpr int64_t padded_width(int64_t width) { return round_up(width, 16); }

// The sums for the gradients of a key and of its value.
[[gnu::always_inline]] inline int64_t floats_per_key(const Attention& attention) {
  return padded_width(attention.key_width) + padded_width(attention.value_width);
}

// Part of the pairs of one sequence and one key head. The heads that share the key head take turns:
// row r is query r / group of the group's head r % group.
struct AttentionTask {
  const Sequence* sequence;
  int64_t item;
  int64_t first_pair;  // how many pairs the sequences before it have, in all heads
  int64_t key_head;
  Span rows;
  Span keys;
  // Backward: whether it has all that the gradients of its rows need, and those of its keys.
  bool owns_rows = true;
  bool owns_keys = true;
  // If not null, receives the task's share of its keys' gradients: floats_per_key() for each key.
  float* key_sums = nullptr;
};

// What a row has summed over some of its keys: the values, the highest score and the total weight.
[[gnu::always_inline]] inline int64_t floats_per_partial_row(const Attention& attention) {
  return padded_width(attention.value_width + 2);
}

}  // namespace softnpu::kernels
