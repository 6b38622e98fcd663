// What this thread's launches are part of.
#pragma once

#include <c10/util/Exception.h>

#include <utility>

namespace softnpu::runtime {

struct LaunchContext {
  bool in_task = false;    // an observed one, whose own calls are no tasks
  bool pieces = false;     // of an operator that the card runs whole, and that was checked as such
  bool trial_run = false;  // see Note [Trial run]: what is read and written does not count
  bool replay = false;     // the rules were checked when it was recorded
  bool formula = false;    // autograd follows a kernel's calls, to derive its gradient

  bool checks_rules() const { return !pieces && !replay; }
};

inline constinit thread_local LaunchContext launch_context;

// Sets one flag while it lives.
class ContextScope {
 public:
  explicit ContextScope(bool LaunchContext::* flag)
      : flag_(launch_context.*flag), outer_(std::exchange(flag_, true)) {}
  ~ContextScope() { flag_ = outer_; }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool& flag_;
  bool outer_;
};

// For work that autograd cannot follow, and that would drop a term of a gradient in silence.
inline void assert_outside_formula() {
  TORCH_INTERNAL_ASSERT(
      !launch_context.formula,
      "a formula runs a raw kernel, so its operator needs a hand-written backward");
}

}  // namespace softnpu::runtime
