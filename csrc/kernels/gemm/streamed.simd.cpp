// Products of a few rows, which are bound by memory.
#include "kernels/gemm/streamed.simd.h"

#include "kernels/gemm/pack.simd.h"
#include "kernels/gemm/share.simd.h"
#include "kernels/scratch.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// Up to this many rows are streamed, however small the right operand is.
constexpr int64_t kAlwaysStreamedRows = kLanes == 16 ? 1 : 3;

// Whether whole vectors can be read along an axis.
bool has_vectors(const Axis& axis, int64_t size) {
  if (axis.tile != 0) {
    return axis.tile == 16 || axis.tile == 32;
  }
  return axis.stride == 1 && size >= kLanes;
}

bool takes_dots(const Gemm& p) {
  return has_vectors(p.right.rows, p.depth) && p.right.columns.tile == 0;
}

}  // namespace

bool is_better_streamed(const Gemm& p) {
  if (p.rows > kFewRows) {
    return false;
  }
  if (takes_dots(p)) {
    // Adding up the lanes of a short dot product costs more than packing.
    return p.depth >= 8 * p.rows;
  }
  // The micro-kernel starts sooner, and has tiles of every width.
  const bool small = p.rows > kAlwaysStreamedRows && p.out.columns.stride == 1 &&
                     (p.depth * p.columns <= 2048 || needs_no_packing(p));
  return has_vectors(p.right.columns, p.columns) && p.right.rows.tile == 0 && !small;
}

void multiply_streamed(const Gemm& p, const Share& share) {
  const Submatrix& all = share.block;
  const auto add_slab = takes_dots(p) ? &add_by_dots : &add_by_lines;
  const int64_t side = all.rows == 1 ? kLongSlabSide : kSlabSide;
  // Vectors that start early may reach before a row of `left` or past a row of sums.
  const int64_t left_stride = round_up(lesser(side, share.depth), 16) + 16;
  const int64_t stride = round_up(lesser(side, all.columns), 4 * kLanes) + 16;
  const auto scratch = Scratch::of_floats(16 + all.rows * (left_stride + 2 * stride));
  float* left = scratch.floats() + 16;
  float* total = left + all.rows * left_stride;
  float* later = total + all.rows * stride;
  for (int64_t item = share.first_item; item < share.end_item; ++item) {
    for (int64_t column = 0; column < all.columns; column += side) {
      const int64_t columns = lesser(side, all.columns - column);
      for (int64_t k = 0; k < share.depth; k += side) {
        const int64_t depth = lesser(side, share.depth - k);
        if (column == 0 || share.depth > side) {
          pack(p.left.item(item), {all.row, share.first_k + k, all.rows, depth},
               Panels::row_major(left, left_stride));
        }
        // Each slab is summed apart, which keeps a long sum accurate.
        float* sums = k == 0 ? total : later;
        std::memset(sums, 0, sizeof(float) * all.rows * stride);
        add_slab({left,
                  left_stride,
                  all.rows,
                  p.right.item(item),
                  {share.first_k + k, all.column + column, depth, columns},
                  sums,
                  stride});
        for (int64_t i = 0; k > 0 && i < all.rows * stride; i += kLanes) {
          store(total + i, load(total + i) + load(later + i));
        }
      }
      share.deliver(p, item, {all.row, all.column + column, all.rows, columns}, total, stride);
    }
  }
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
