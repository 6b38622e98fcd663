// Packs operands into the panels of floats that the micro-kernel reads.
#pragma once

#include "kernels/gemm/matrix.h"
#include "kernels/gemm/tile.simd.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// Converts a block of the batch's first matrix, however it lies. Columns up to the next multiple of
// kLanes become zero.
void pack(const Matrix& from, const Submatrix& block, const Panels& to);

}  // namespace softnpu::kernels::SOFTNPU_ISA
