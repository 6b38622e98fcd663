// Ctrl-C during long work. Python only notes the signal, so native code that waits must ask.
#pragma once

#include <cstdint>

namespace softnpu {

// What is thrown for Ctrl-C derives from this and from std::exception. Code that catches it to
// clean up must rethrow it.
struct Interrupted {};

// `check` throws if Ctrl-C has been pressed. The bindings set it, once.
void set_interrupt_check(void (*check)());

// May wait for the interpreter, so call it a few times a second at most.
void throw_if_interrupted();

// For a loop of short steps, each of which may call poll(). Work that is over within one interval
// is never cut short.
class InterruptPoll {
 public:
  static constexpr int64_t kIntervalNanoseconds = 200'000'000;

  InterruptPoll();
  void poll();

 private:
  int64_t next_;
};

}  // namespace softnpu
