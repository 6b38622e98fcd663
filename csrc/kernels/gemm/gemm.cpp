#include "kernels/gemm/gemm.h"

#include <algorithm>

#include "kernels/table.h"

namespace softnpu::kernels {
namespace {

// A sum of this many products of int8 is at most 2^24, so float32 holds it exactly.
constexpr int64_t kExactDepth = 1024;

void multiply_int8(const Gemm& problem, const Cores& cores) {
  if (cores.isa->kernels.multiply_with_vnni(problem, cores)) {
    return;
  }
  Gemm part = problem;
  for (int64_t k = 0; k < problem.depth; k += kExactDepth) {
    part.depth = std::min(kExactDepth, problem.depth - k);
    part.left = problem.left.advanced(problem.left.columns.offset(k));
    part.right = problem.right.advanced(problem.right.rows.offset(k));
    cores.isa->kernels.multiply_once(part, cores);
    part.addend = problem.out;
  }
}

}  // namespace

void multiply(const Gemm& problem, const Cores& cores) {
  if (problem.batch == 0 || problem.rows == 0 || problem.columns == 0) {
    return;
  }
  if (problem.out.type == Element::kInt32) {
    multiply_int8(problem, cores);
  } else {
    cores.isa->kernels.multiply_once(problem, cores);
  }
}

int64_t run_at_peak(int64_t steps, const Cores& cores) {
  const auto run = cores.isa->kernels.run_fma_chains;
  cores.for_each(cores.threads, [&](int64_t) { run(steps); });
  return run(1) * steps * cores.threads;
}

}  // namespace softnpu::kernels
