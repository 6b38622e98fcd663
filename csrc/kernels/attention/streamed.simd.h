// Attention's two products for a few rows, as in decoding. Packing the keys would cost more than
// multiplying them, so they are read where they lie and converted in registers.
#pragma once

#include "kernels/attention/operands.simd.h"

namespace softnpu::kernels::SOFTNPU_ISA {

inline constexpr int64_t kMostStreamedRows = 8;

// In both, `keys` are at most kHeldKeys and have adjacent columns, and scores lie kScoreStride
// apart. Rows of floats have room for whole vectors.

// scores = queries keysT, or scores += that if `add`.
void stream_scores(const KeyRows& array, Span keys, const Scalars& queries, int64_t rows,
                   float* scores, bool add);

// sums += weights values
void stream_values(const KeyRows& array, Span keys, const float* weights, int64_t rows, float* sums,
                   int64_t stride);

}  // namespace softnpu::kernels::SOFTNPU_ISA
