#include "kernels/gemm/grouped.h"

#include <algorithm>
#include <atomic>
#include <functional>

namespace softnpu::kernels {
namespace {

// In multiply-adds. Reading the right operand costs about as much as 16 rows.
int64_t cost_of(const Gemm& p) { return p.batch * (p.rows + 16) * p.columns * p.depth; }

constexpr int64_t kLeastThreadedCost = 1 << 20;

}  // namespace

void multiply_each(std::vector<Gemm> problems, const Cores& cores) {
  std::ranges::stable_sort(problems, std::greater(), cost_of);
  int64_t remaining = 0;
  for (const Gemm& problem : problems) {
    remaining += cost_of(problem);
  }
  // A thread that has a product to itself packs nothing twice and waits for no other. Only those
  // too large to be balanced by the rest are shared out.
  size_t next = 0;
  for (; next < problems.size() && (remaining < kLeastThreadedCost ||
                                    2 * cost_of(problems[next]) * cores.threads > remaining);
       ++next) {
    multiply(problems[next], cores);
    remaining -= cost_of(problems[next]);
  }
  if (next == problems.size()) {
    return;
  }
  Cores alone = cores;
  alone.threads = 1;
  std::atomic<size_t> queue = next;
  cores.for_each(cores.threads, [&](int64_t) {
    for (size_t index = queue++; index < problems.size(); index = queue++) {
      multiply(problems[index], alone);
    }
  });
}

}  // namespace softnpu::kernels
