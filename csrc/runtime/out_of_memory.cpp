#include "runtime/out_of_memory.h"

#include <atomic>

#include "kernels/scratch_source.h"
#include "runtime/allocator_internal.h"

namespace softnpu::runtime {
namespace {

struct {
  std::atomic<int64_t> first = 0;  // 0: none fails, and none is counted
  std::atomic<int64_t> last = 0;
  std::atomic<int64_t> counted = 0;
} constinit failing;

}  // namespace

void throw_host_out_of_memory(std::string_view op) {
  C10_THROW_ERROR(
      OutOfMemoryError,
      c10::str("NPU out of memory. The host could not give ", op,
               " its working memory. The limit that SoftNPU met is the host's memory or "
               "the process's address space, not the device's capacity."));
}

bool must_fail() {
  if (failing.first.load(std::memory_order_relaxed) == 0) [[likely]] {
    return false;
  }
  const int64_t number = ++failing.counted;
  return failing.first <= number && number <= failing.last;
}

void fail_allocations(int64_t first, int64_t last) {
  ensure_initialized();
  kernels::bypass_scratch_stacks(true);
  failing.counted = 0;
  failing.last = last;
  failing.first = first;
}

int64_t stop_failing_allocations() {
  failing.first = 0;
  kernels::bypass_scratch_stacks(false);
  return failing.counted;
}

}  // namespace softnpu::runtime
