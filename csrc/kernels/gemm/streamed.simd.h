// What the kernels for few rows share. They read the right operand once, in the order in which it
// lies, and convert it in registers.
#pragma once

#include "kernels/gemm/matrix.h"
#include "kernels/simd/vec.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// The registers hold this many rows of four vectors.
inline constexpr int kGroupRows = kRegisters == 32 ? 5 : 3;
// How many distant addresses are read in turn. More streams give more memory bandwidth, until they
// outnumber the ways of the first-level cache and evict each other.
inline constexpr int kStreams = kLanes == 16 ? 12 : 8;
// The longest side of a slab: for one row of the left operand, and for several.
inline constexpr int64_t kLongSlabSide = 8192;
inline constexpr int64_t kSlabSide = 2048;

// sums += left * right, for a part of a share that has its left operand in floats.
struct Slab {
  const float* left;
  int64_t left_stride;
  int64_t rows;
  Matrix right;
  Submatrix block;  // of `right`
  float* sums;
  int64_t sums_stride;

  // A rectangle of the right operand's block, from its corner.
  Slab part(const Submatrix& of) const {
    return {left + of.row,
            left_stride,
            rows,
            right,
            {block.row + of.row, block.column + of.column, of.rows, of.columns},
            sums + of.column,
            sums_stride};
  }

  template <class T>
  const T* corner() const {
    return static_cast<const T*>(right.data) + right.rows.offset(block.row) +
           right.columns.offset(block.column);
  }
};

template <int kRows = kGroupRows, class Body>
SOFTNPU_INLINE void for_each_group(int64_t rows, const Body& body, int64_t row = 0) {
  for (; row + kRows <= rows; row += kRows) {
    body(row, std::integral_constant<int, kRows>());
  }
  if constexpr (kRows > 1) {
    for_each_group<kRows - 1>(rows, body, row);
  }
}

// Lists where each vector of [first, first + count) lies along an axis of stride 1. A tile's
// padding may be read. Without tiles, a last vector that is not full starts early instead, and the
// result says by how many lanes.
inline int64_t list_vectors(const Axis& axis, int64_t first, int64_t count, int64_t* offsets) {
  const int64_t vectors = ceil_div(count, kLanes);
  for (int64_t v = 0; v < vectors; ++v) {
    offsets[v] = axis.offset(first + v * kLanes);
  }
  const int64_t early = axis.tile == 0 ? vectors * kLanes - count : 0;
  offsets[vectors - 1] -= early;
  return early;
}

// For a right operand whose depth is adjacent, as nn.Linear's weight is.
void add_by_dots(const Slab& slab);

// For one whose columns are adjacent. The sums must start as zero.
void add_by_lines(const Slab& slab);

}  // namespace softnpu::kernels::SOFTNPU_ISA
