// What plugs into launch. Every piece of work on device memory is a task: ATen's operators and
// ours, copies, collectives and compiled kernels alike are dispatcher operators with arguments.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>

#include "launch/operand_info.h"

namespace softnpu::launch {

// It runs on the current stream of `seen.device`. The calls that a task makes are not tasks.
struct Task {
  const Operator& op;
  const OperandInfo& info;
  Stack& stack;  // ends with the arguments until the task has run, and then with the results
};

class Observer {
 public:
  // `run` applies the card's rules and computes. It may throw.
  virtual void around(const Task& task, c10::function_ref<void()> run) = 0;

 protected:
  ~Observer() = default;
};

// From the outermost to the innermost.
enum class ObserverSlot { kGraph, kChecker, kProfiler };

// For every thread. Null empties the slot. An observer is never destroyed, since another thread
// may still be inside it.
void set_observer(ObserverSlot slot, Observer* observer);

namespace detail {
extern std::atomic<int> observer_count;
}

inline bool observed() { return detail::observer_count.load(std::memory_order_relaxed) != 0; }

void run_observed(const Task& task, c10::function_ref<void()> run);

}  // namespace softnpu::launch
