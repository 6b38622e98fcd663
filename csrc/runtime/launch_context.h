// What this thread's launches are part of.
#pragma once

#include <utility>

namespace softnpu::runtime {

struct LaunchContext {
  bool in_task = false;    // an observed one, whose own calls are no tasks
  bool pieces = false;     // of an operator that the card runs whole, and that was checked as such
  bool trial_run = false;  // see Note [Trial run]: what is read and written does not count
  bool replay = false;     // the rules were checked when it was recorded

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

}  // namespace softnpu::runtime
