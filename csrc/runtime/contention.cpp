#include "runtime/contention.h"

#include <pthread.h>
#include <sys/resource.h>

#include <atomic>
#include <chrono>
#include <ctime>
#include <thread>

#include "compat/parallel.h"
#include "device/settings.h"

// libgomp's entry for a parallel region. Null if PyTorch has another OpenMP.
extern "C" [[gnu::weak, gnu::visibility("default")]] void GOMP_parallel(void (*)(void*), void*,
                                                                        unsigned, unsigned);

namespace softnpu::runtime {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::nanoseconds kWindow = 100ms;
// Threads that share a core swap every few milliseconds, and an idle machine's seldom.
constexpr std::chrono::nanoseconds kCalmBetweenPreemptions = 10ms;
constexpr std::chrono::nanoseconds kThrottledFor = 10s;

std::atomic<int64_t> window_start = 0;
std::atomic<int64_t> preemptions_before = 0;
std::atomic<bool> throttled = false;

// libgomp ends the process if it cannot start a thread, as under a limit on addresses.
bool may_throttle() {
  rlimit addresses{};
  getrlimit(RLIMIT_AS, &addresses);
  return GOMP_parallel != nullptr && addresses.rlim_cur == RLIM_INFINITY &&
         device::read_variable("GOMP_SPINCOUNT").empty() &&
         device::read_variable("OMP_WAIT_POLICY").empty();
}

// The team ends with the thread that started it.
void park_team(int working) {
  pthread_setname_np(pthread_self(), "softnpu-parked");
  const int spare = static_cast<int>(std::thread::hardware_concurrency()) - working;
  GOMP_parallel([](void* /*data*/) {}, nullptr, std::max(spare, 0) + 2, 0);
  std::this_thread::sleep_for(kThrottledFor);
  throttled = false;
}

void end_window(int64_t length) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const int64_t preemptions = usage.ru_nivcsw - preemptions_before.exchange(usage.ru_nivcsw);
  if (preemptions * kCalmBetweenPreemptions.count() > length && at::get_num_threads() > 1 &&
      may_throttle() && !throttled.exchange(true)) {
    try {
      std::thread(park_team, at::get_num_threads()).detach();
    } catch (const std::system_error&) {
      throttled = false;
    }
  }
}

}  // namespace

void watch_for_contention() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  const int64_t now = time.tv_sec * 1'000'000'000 + time.tv_nsec;
  int64_t start = window_start.load(std::memory_order_relaxed);
  if (now - start >= kWindow.count() && window_start.compare_exchange_strong(start, now)) {
    end_window(now - start);
  }
}

}  // namespace softnpu::runtime
