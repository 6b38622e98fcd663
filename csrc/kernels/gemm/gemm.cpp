#include "kernels/gemm/gemm.h"

#include <algorithm>

#include "kernels/gemm/vnni.h"

namespace softnpu::kernels {
namespace {

// A sum of this many products of int8 is at most 2^24, so float32 holds it exactly.
constexpr int64_t kExactDepth = 1024;

void multiply_int8(const Product& product, const Cores& cores) {
  if (SOFTNPU_FOR_ISA(cores.isa, multiply_with_vnni)(product, cores)) {
    return;
  }
  Product part = product;
  for (int64_t k = 0; k < product.depth; k += kExactDepth) {
    part.depth = std::min(kExactDepth, product.depth - k);
    part.left = product.left.advanced(product.left.columns.offset(k));
    part.right = product.right.advanced(product.right.rows.offset(k));
    SOFTNPU_FOR_ISA(cores.isa, multiply_once)(part, cores);
    part.addend = product.out;
  }
}

}  // namespace

void multiply(const Product& product, const Cores& cores) {
  if (product.batch == 0 || product.rows == 0 || product.columns == 0) {
    return;
  }
  if (product.out.type == Element::kInt32) {
    multiply_int8(product, cores);
  } else {
    SOFTNPU_FOR_ISA(cores.isa, multiply_once)(product, cores);
  }
}

int64_t run_at_peak(int64_t steps, const Cores& cores) {
  const auto run = SOFTNPU_FOR_ISA(cores.isa, run_fma_chains);
  cores.for_each(cores.threads, [&](int64_t) { run(steps); });
  return run(1) * steps * cores.threads;
}

}  // namespace softnpu::kernels
