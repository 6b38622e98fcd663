// A flag of the thread, which is up while an object lives. Each type that derives from it is a flag
// of its own: `struct Replaying : ThreadFlag<Replaying> {};`.
#pragma once

#include <utility>

namespace softnpu::runtime {

template <class Name>
class ThreadFlag {
 public:
  ThreadFlag(const ThreadFlag&) = delete;
  ThreadFlag& operator=(const ThreadFlag&) = delete;
  ~ThreadFlag() { active_ = outer_; }

  static bool active() { return active_; }

 private:
  friend Name;
  ThreadFlag() : outer_(std::exchange(active_, true)) {}

  static constinit inline thread_local bool active_ = false;
  bool outer_;
};

}  // namespace softnpu::runtime
