// Matrix products.
#pragma once

#include <cstdint>

#include "kernels/cores.h"
#include "kernels/gemm/matrix.h"

namespace softnpu::kernels {

// out = alpha * left * right + beta * addend, for each matrix of a batch.
//
// Floating operands may differ in type. They are summed in float32 and rounded once, to out's type.
// int8 operands give an exact int32 `out`, and take no factors. The order of the sums depends only
// on the sizes, the layouts, the instruction set and the number of threads.
struct Gemm {
  int64_t batch = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix left;
  Matrix right;
  Matrix out;
  // Left out if its data is null. It has out's type and no tiles, and may be `out` itself.
  Matrix addend;
  float alpha = 1;
  float beta = 1;

  // The same product, with every matrix read the other way round.
  [[gnu::always_inline]] Gemm transposed() const {
    return {batch,
            columns,
            rows,
            depth,
            right.transposed(),
            left.transposed(),
            out.transposed(),
            addend.transposed(),
            alpha,
            beta};
  }
};

// With no more rows than this, or no more columns, a product is bound by memory.
inline constexpr int64_t kFewRows = 12;

// The depth must be positive.
void multiply(const Gemm& problem, const Cores& cores);

// Keeps every thread's multipliers full for `steps` steps, and returns how many floating-point
// operations that was. Timed, it gives the peak that products are measured against.
int64_t run_at_peak(int64_t steps, const Cores& cores);

}  // namespace softnpu::kernels
