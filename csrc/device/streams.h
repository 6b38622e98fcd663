// Streams and events. Work runs when it is called, so all that is left of a stream is what the
// program has ordered: vector clocks keep that.
#pragma once

#include <array>
#include <atomic>
#include <compare>
#include <cstdint>
#include <map>
#include <vector>

#include "base/fork_safe_mutex.h"
#include "device/settings.h"

namespace softnpu::device {

struct StreamId {
  int device = 0;
  int index = 0;  // 0 is the device's default stream

  auto operator<=>(const StreamId&) const = default;
};

// Whether it was made from a handle that the machine did not give out.
bool is_external(StreamId id);

// For each stream, the last of its ticks that is known to be over.
class Clock {
 public:
  uint64_t operator[](size_t timeline) const {
    return timeline < ticks_.size() ? ticks_[timeline] : 0;
  }
  void advance(size_t timeline);
  void join(const Clock& other);

 private:
  std::vector<uint64_t> ticks_;
};

// A point in a stream, with everything that is ordered before it.
struct Event {
  Clock clock;
  size_t timeline = 0;
  int64_t time = 0;  // nanoseconds of the steady clock; in the future if the stream sleeps
};

// Thread-safe.
class Streams {
 public:
  explicit Streams(int per_pool) : per_pool_(per_pool) {}

  // Round-robin from the device's pool of that priority.
  StreamId from_pool(int device, bool high_priority);
  // The stream with this handle; an unknown handle gets a stream of its own.
  StreamId from_handle(int device, uint64_t handle);
  uint64_t handle(StreamId id);
  bool exists(StreamId id);
  static bool is_high_priority(StreamId id);

  void record(StreamId id, Event& event);
  void wait(StreamId id, const Event& event);
  // Keeps the stream busy without holding up the host.
  void sleep(StreamId id, int64_t nanoseconds);

  // A query that returns true orders the host after the work, as waiting for it does.
  bool query(const Event& event);
  bool query(StreamId id);
  void synchronize(const Event& event);
  void synchronize(StreamId id);
  void synchronize_device(int device);

  // Whether the program has ordered whatever `id` runs next after `event`.
  bool is_ordered_after(StreamId id, const Event& event);

  // The position of the next work on `id`. Unlike record(), it does not advance the stream's clock.
  void position(StreamId id, Event& next);
  // What the host has waited for.
  void host_position(Clock& over);

  static int64_t now();

 private:
  // Its clock is what it has waited for, and its own entry counts the ticks that it has ended.
  using Stream = Event;

  Stream& stream(StreamId id);
  void end_tick(Stream& stream);

  ForkSafeMutex mutex_;
  int per_pool_;
  Clock host_;

  std::map<StreamId, Stream> streams_;
  std::array<std::array<int, 2>, kMaxDevices> next_in_pool_{};
  std::array<std::vector<uint64_t>, kMaxDevices> external_handles_;
};

}  // namespace softnpu::device
