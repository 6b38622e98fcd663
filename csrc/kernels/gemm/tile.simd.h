// The micro-kernel: products of float blocks that are already in the cache.
#pragma once

#include <cstdint>

#include "kernels/simd/vec.h"

namespace softnpu::kernels::SOFTNPU_ISA {

class Ahead;

// The tile of the result that stays in registers.
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kTileVectors = kRegisters / 8;
inline constexpr int64_t kTileColumns = kTileVectors * kLanes;

// The left operand is read one float at a time, so it may lie either way round.
struct Scalars {
  const float* data;
  int64_t row_stride;
  int64_t depth_stride = 1;
};

// Floats in panels of kTileColumns columns. Every row must have room for whole vectors.
struct Panels {
  float* data;
  int64_t row_stride;
  int64_t panel_stride;

  // Each panel in one piece, which the micro-kernel reads fastest.
  static constexpr Panels packed(float* data, int64_t rows) {
    return {data, kTileColumns, rows * kTileColumns};
  }
  static constexpr int64_t packed_floats(int64_t rows, int64_t columns) {
    return rows * round_up(columns, kTileColumns);
  }
  static constexpr Panels row_major(float* data, int64_t row_stride) {
    return {data, row_stride, kTileColumns};
  }

  constexpr float* at(int64_t row, int64_t column) const {
    const auto unsigned_column = static_cast<uint64_t>(column);
    return data + row * row_stride +
           static_cast<int64_t>(unsigned_column / kTileColumns) * panel_stride +
           static_cast<int64_t>(unsigned_column % kTileColumns);
  }
};

// Rows of `left` that are this far apart hold a block of depth, and share no sets of the cache.
inline constexpr int64_t kFastRowStride = 272;

// out = left * right + addend, for `rows` by `depth` times `depth` by `columns`. The addend is left
// out if its data is null, and may be `out`. Only `right` needs room for whole vectors, and it
// should fit in half of the second-level cache. This is fastest where `right` is packed and the
// depth of `left` is adjacent.
void multiply_into(const Scalars& left, const Panels& right, const Panels& addend,
                   const Panels& out, int64_t rows, int64_t columns, int64_t depth, Ahead* ahead);

// sums = left * right, or sums += left * right if `add`, up to the next multiple of kLanes columns.
inline void multiply_panels(const Scalars& left, const Panels& right, const Panels& sums,
                            int64_t rows, int64_t columns, int64_t depth, bool add,
                            Ahead* ahead = nullptr) {
  multiply_into(left, right, add ? sums : Panels{}, sums, rows, round_up(columns, kLanes), depth,
                ahead);
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
