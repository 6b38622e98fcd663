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

class DeviceListener {
 public:
  virtual void found(const card::Rule& rule, const std::string& detail) = 0;

  virtual void initialized() = 0;
  virtual void used_after_fork() = 0;

  // `adopted`: it was a kernel's scratch, and holds its result already.
  virtual void allocated(const device::Receipt& receipt, size_t nbytes, bool adopted) = 0;
  virtual void stream_recorded(const void* data, device::StreamId stream) = 0;
  // Of device or pinned memory, before anything can take its place.
  virtual void freeing(const void* data) = 0;

 protected:
  ~DeviceListener() = default;
};

namespace detail {
inline constinit std::atomic<DeviceListener*> device_listener = nullptr;
}

// Null while the checker is off. A listener is never destroyed.
inline DeviceListener* device_listener() {
  return detail::device_listener.load(std::memory_order_acquire);
}
inline void set_device_listener(DeviceListener* listener) { detail::device_listener = listener; }
inline bool checking() {
  return detail::device_listener.load(std::memory_order_relaxed) != nullptr;
}

// While one lives, this thread's tasks are trial runs: the rules check them, but the checker takes
// no notice of what they read and write.
struct Unwatched : ThreadFlag<Unwatched> {};

}  // namespace softnpu::runtime
