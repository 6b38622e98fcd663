// A product as the threads see it: how it is shared out, and the two ways to compute a share.
#pragma once

#include "kernels/gemm/gemm.h"
#include "kernels/gemm/tile.simd.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// One thread's part of the same block of a run of the batch's matrices.
struct Share {
  int64_t first_item;
  int64_t end_item;
  Submatrix block;
  int64_t first_k;
  int64_t depth;
  // Where the share has only part of the depth, it has one item, whose sums go to this matrix and
  // not to the result.
  float* partial;
  int64_t partial_stride;

  void deliver(const Gemm& problem, int64_t item, const Submatrix& part, const float* sums,
               int64_t stride) const;
};

using Method = void (*)(const Gemm& problem, const Share& share);

// Packs blocks of the right operand, and runs all the rows past each.
void multiply_packed(const Gemm& problem, const Share& share);
// Few enough rows, and a right operand of floats that stays in the cache, which is read in place.
bool needs_no_packing(const Gemm& problem);

// Reads the right operand once, where it lies.
void multiply_streamed(const Gemm& problem, const Share& share);
bool is_better_streamed(const Gemm& problem);

void run(const Gemm& problem, Method method, const Cores& cores);

}  // namespace softnpu::kernels::SOFTNPU_ISA
