// A mutex that a forked child always finds unlocked, with what it guards in order.
#pragma once

#include <mutex>

namespace softnpu {

// fork() takes every one of these, the youngest first. So a thread that holds one may take only
// older ones, and may not create one.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
};

}  // namespace softnpu
