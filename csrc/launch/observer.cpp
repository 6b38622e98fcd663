#include "launch/observer.h"

#include <array>

#include "runtime/thread_flag.h"

namespace softnpu::launch {
namespace {

std::array<std::atomic<Observer*>, static_cast<size_t>(Seat::kProfiler) + 1> seats;

struct InsideTask : runtime::ThreadFlag<InsideTask> {};

void run_from(size_t seat, const Task& task, c10::function_ref<void()> run) {
  for (; seat < seats.size(); ++seat) {
    if (Observer* observer = seats[seat].load(std::memory_order_acquire)) {
      observer->around(task, [&] { run_from(seat + 1, task, run); });
      return;
    }
  }
  run();
}

}  // namespace

std::atomic<int> detail::seated_observers = 0;

void seat_observer(Seat seat, Observer* observer) {
  const Observer* before = seats[static_cast<size_t>(seat)].exchange(observer);
  detail::seated_observers += (observer != nullptr) - (before != nullptr);
}

void run_observed(const Task& task, c10::function_ref<void()> run) {
  if (InsideTask::active()) {
    run();
    return;
  }
  const InsideTask inside;
  run_from(0, task, run);
}

}  // namespace softnpu::launch
