#include "base/interruption.h"

#include <ctime>

namespace softnpu {
namespace {

void (*interrupt_check)() = nullptr;

// Accurate to a few milliseconds, and much cheaper to read than the steady clock.
int64_t coarse_now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace

void set_interrupt_check(void (*check)()) { interrupt_check = check; }

void throw_if_interrupted() {
  if (interrupt_check != nullptr) {
    interrupt_check();
  }
}

InterruptPoll::InterruptPoll() : next_(coarse_now() + kIntervalNanoseconds) {}

void InterruptPoll::poll() {
  if (const int64_t now = coarse_now(); now >= next_) {
    next_ = now + kIntervalNanoseconds;
    throw_if_interrupted();
  }
}

}  // namespace softnpu
