// Writes float sums to a product's result.
#pragma once

#include "kernels/gemm/gemm.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// Scales row-major sums, adds the addend and rounds them into a block of one of the batch's
// results. It reads each row of sums up to a vector past its end.
void write_result(const Gemm& problem, int64_t item, const Submatrix& block, const float* sums,
                  int64_t stride);

}  // namespace softnpu::kernels::SOFTNPU_ISA
