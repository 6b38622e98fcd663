#include "launch/observer.h"

#include <array>

#include "runtime/thread_flag.h"

namespace softnpu::launch {
namespace {

std::array<std::atomic<Observer*>, static_cast<size_t>(ObserverSlot::kProfiler) + 1> slots;

struct InsideTask : runtime::ThreadFlag<InsideTask> {};

void run_from(size_t slot, const Task& task, c10::function_ref<void()> run) {
  for (; slot < slots.size(); ++slot) {
    if (Observer* observer = slots[slot].load(std::memory_order_acquire)) {
      observer->around(task, [&] { run_from(slot + 1, task, run); });
      return;
    }
  }
  run();
}

}  // namespace

std::atomic<int> detail::observer_count = 0;

void set_observer(ObserverSlot slot, Observer* observer) {
  const Observer* before = slots[static_cast<size_t>(slot)].exchange(observer);
  detail::observer_count += (observer != nullptr) - (before != nullptr);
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
