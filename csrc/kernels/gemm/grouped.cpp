#include "kernels/gemm/grouped.h"

#include <algorithm>
#include <atomic>
#include <functional>

namespace softnpu::kernels {
namespace {

// In multiply-adds. Reading the right operand costs about as much as 16 rows.
int64_t cost_of(const Product& p) { return p.batch * (p.rows + 16) * p.columns * p.depth; }

constexpr int64_t kLeastThreadedCost = 1 << 20;

}  // namespace

void multiply_each(std::vector<Product> products, const Cores& cores) {
  std::ranges::stable_sort(products, std::greater(), cost_of);
  int64_t remaining = 0;
  for (const Product& product : products) {
    remaining += cost_of(product);
  }
  // A thread that has a product to itself packs nothing twice and waits for no other. Only those
  // too large to be balanced by the rest are shared out.
  size_t next = 0;
  for (; next < products.size() && (remaining < kLeastThreadedCost ||
                                    2 * cost_of(products[next]) * cores.threads > remaining);
       ++next) {
    multiply(products[next], cores);
    remaining -= cost_of(products[next]);
  }
  if (next == products.size()) {
    return;
  }
  Cores alone = cores;
  alone.threads = 1;
  std::atomic<size_t> queue = next;
  cores.for_each(cores.threads, [&](int64_t) {
    for (size_t index = queue++; index < products.size(); index = queue++) {
      multiply(products[index], alone);
    }
  });
}

}  // namespace softnpu::kernels
