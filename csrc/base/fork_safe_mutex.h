// A mutex that is held across fork(), so that a child finds it unlocked and its data consistent.
#pragma once

#include <mutex>

namespace softnpu {

// fork() locks all of these, the last created first. So a thread that holds one may lock only those
// created earlier, and may not create one.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
};

}  // namespace softnpu
