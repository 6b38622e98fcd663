// How attention's forward and backward reach their operands: a block of rows against a block of
// keys at a time.
#pragma once

#include "kernels/attention/tasks.h"
#include "kernels/gemm/tile.simd.h"
#include "kernels/simd/math.h"

namespace softnpu::kernels::SOFTNPU_ISA {

inline constexpr int64_t kHeldKeys = 256;
inline constexpr int64_t kScoreStride = kFastRowStride;
static_assert(kHeldKeys <= kScoreStride && kHeldKeys % kKeyAlignment == 0 &&
              kKeyAlignment % kTileColumns == 0);

inline constexpr float kInfinity = __builtin_inff();

// Fewer keys are packed at a time where they are wide, so that they stay in the second-level cache.
constexpr int64_t keys_per_block(int64_t floats_per_key) {
  constexpr int64_t kPackedFloats = 1 << 17;
  const int64_t runs = kPackedFloats / greater(1, floats_per_key) / kKeyAlignment;
  return lesser(kHeldKeys, greater(1, runs) * kKeyAlignment);
}

// The distance between rows of floats that the micro-kernel takes on its left.
constexpr int64_t left_stride(int64_t width) {
  return greater(kFastRowStride, round_up(width, kLanes) + kLanes);
}

// The panels from a row and a column on. The column starts a panel.
constexpr Panels corner(const Panels& panels, int64_t row, int64_t column) {
  return {panels.at(row, column), panels.row_stride, panels.panel_stride};
}

// scores = left * right, for rows left_stride() apart and scores kScoreStride apart.
void multiply_rows(const Scalars& left, const Panels& right, float* scores, int64_t rows,
                   int64_t keys, int64_t depth);

// What to subtract from a row's scores. A row that has nothing to attend to must not give NaN.
SOFTNPU_INLINE Vec shift_for(Vec highest) { return keep(highest, highest != -kInfinity); }

inline float highest_of(const float* scores, int64_t count) {
  Vec even = load(scores);
  Vec odd = even;
  int64_t at = kLanes;
  for (; at + kLanes < count; at += 2 * kLanes) {
    odd = max(odd, load(scores + at));
    even = max(even, load(scores + at + kLanes));
  }
  return max_of_lanes(max(even, at < count ? max(odd, load(scores + at)) : odd));
}

// Returns their sum.
inline float exponentiate(float* scores, int64_t count, float shift) {
  Vec sum{};
  for (int64_t at = 0; at < count; at += kLanes) {
    const Vec weight = exp_of_negative(load(scores + at) - shift);
    store(scores + at, weight);
    sum += weight;
  }
  return sum_of_lanes(sum);
}

// Some rows of a task. They are numbered from 0 here.
class HeldRows {
 public:
  HeldRows(const Attention& attention, const AttentionTask& task, Span rows);

  int64_t count() const { return count_; }
  int64_t head(int64_t row) const { return rows_[row].head; }

  // Those of `keys` that the band shows to any of `rows`, from an aligned one on. It may be empty.
  Span visible(Span rows, Span keys) const {
    if (rows.size() == 0) {
      return {};
    }
    const int64_t begin = greater(keys.begin, rows_[rows.begin].keys.begin);
    const int64_t end = lesser(keys.end, rows_[rows.end - 1].keys.end);
    return begin < end ? Span{begin / kKeyAlignment * kKeyAlignment, end} : Span{};
  }

  // For an array shaped like the query. Reading fills the last vector of each row with zeros.
  void read(const Heads& array, int64_t width, float factor, float* to, int64_t stride) const;
  void write(const Heads& array, int64_t width, const float* factors, const float* from,
             int64_t stride) const;
  float& statistic(const Heads& array, int64_t row) const { return *start_of<float>(array, row); }

  // In these three the first float stands for the first of `keys`.

  // Adds the bias, and hides what the mask and the band hide, and the rest of the last vector.
  void finish_scores(int64_t row, Span keys, float* scores) const;
  // 0 for a pair that is dropped, and the inverse of its chance for one that is kept. It may fill
  // the floats up to the next aligned key.
  void draw_dropout(int64_t row, Span keys, float* factors) const;
  void write_bias_gradient(const Heads& array, int64_t row, Span keys, const float* from) const;

 private:
  struct Row {
    int64_t head;
    int64_t query;
    struct {
      int64_t begin, end;
    } keys;
  };

  int64_t offset(const Heads& array, int64_t row, int64_t first_row) const {
    return task_.item * array.item_stride + rows_[row].head * array.head_stride +
           (first_row + rows_[row].query) * array.row_stride;
  }
  template <class T>
  T* start_of(const Heads& array, int64_t row) const {
    return static_cast<T*>(array.data) + offset(array, row, task_.sequence->first_query);
  }
  int64_t pair_offset(const Heads& array, int64_t row, int64_t key) const {
    return offset(array, row, task_.sequence->mask_row) +
           (task_.sequence->mask_column + key) * array.columns.stride;
  }

  const Attention& attention_;
  const AttentionTask& task_;
  int64_t count_;
  Row rows_[kHeldRows];
};

// The rows of one of a task's arrays that are shaped like the key, wherever its pages put them.
class KeyRows {
 public:
  KeyRows(const Attention& attention, const AttentionTask& task, const Heads& array, int64_t width)
      : pages_(attention.pages), task_(task), array_(array), width_(width) {}

  int64_t width() const { return width_; }
  Element type() const { return array_.type; }
  bool has_adjacent_columns() const {
    return width_ == 0 || (array_.columns.stride == 1 && array_.columns.tile == 0);
  }

  // A row of `to` for each key.
  void pack_rows(Span keys, const Panels& to) const;
  // A column of `to` for each key.
  void pack_columns(Span keys, const Panels& to) const;
  void list_addresses(Span keys, const void** addresses) const;
  void write(Span keys, const float* from, int64_t stride) const;

 private:
  // Calls visit(matrix, first, count) for each run of keys at one stride. `first` counts from 0.
  template <class Visit>
  void for_each_run(Span keys, const Visit& visit) const;

  const Pages& pages_;
  const AttentionTask& task_;
  const Heads& array_;
  int64_t width_;
};

}  // namespace softnpu::kernels::SOFTNPU_ISA
