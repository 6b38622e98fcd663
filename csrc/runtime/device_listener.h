// What the checker must hear of besides tasks. Every call comes with no lock held.
#pragma once

#include <atomic>
#include <string>

#include "card/rules.h"
#include "runtime/thread_flag.h"

namespace softnpu::device {
struct Receipt;
struct StreamId;
}  // namespace softnpu::device

namespace softnpu::runtime {

class Witness {
 public:
  virtual void found(const card::Rule& rule, const std::string& seen) = 0;

  virtual void initialised() = 0;
  virtual void used_after_fork() = 0;

  // `adopted`: it was a kernel's scratch, and holds its result already.
  virtual void allocated(const device::Receipt& receipt, size_t nbytes, bool adopted) = 0;
  virtual void stream_recorded(const void* data, device::StreamId stream) = 0;
  // Of device or pinned memory, before anything can take its place.
  virtual void freeing(const void* data) = 0;

 protected:
  ~Witness() = default;
};

namespace detail {
inline constinit std::atomic<Witness*> witness = nullptr;
}

// Null while the checker is off. A witness is never destroyed.
inline Witness* witness() { return detail::witness.load(std::memory_order_acquire); }
inline void seat_witness(Witness* seated) { detail::witness = seated; }
inline bool checking() { return detail::witness.load(std::memory_order_relaxed) != nullptr; }

// While one lives, this thread's tasks are rehearsals: the rules judge them, but the checker takes
// no notice of what they read and write.
struct Unwatched : ThreadFlag<Unwatched> {};

}  // namespace softnpu::runtime
