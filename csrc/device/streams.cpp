#include "device/streams.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>

#include "base/interruption.h"
#include "device/listener.h"

namespace softnpu::device {
namespace {

// Indices: the default stream, the normal pool, the high-priority pool, then external streams.
constexpr int kPoolSlots = 32;
constexpr int kFirstExternal = 1 + 2 * kPoolSlots;
// Each external stream adds an entry to the vector clock of every stream and event.
constexpr size_t kMostExternal = 1024;

// Handles look like the card's pointers, but point at nothing.
constexpr uint64_t kFirstHandle = 0xa5ce00000000;
constexpr uint64_t kHandleStep = 0x100;

constexpr int64_t kLatestTime = int64_t{1} << 61;

void sleep_until(int64_t time) {
  if (time == 0) {
    return;
  }
  constexpr int64_t kInterval = InterruptPoll::kIntervalNanoseconds;
  while (time - Streams::now() > kInterval) {
    std::this_thread::sleep_for(std::chrono::nanoseconds(kInterval));
    throw_if_interrupted();
  }
  std::this_thread::sleep_for(std::chrono::nanoseconds(time - Streams::now()));
}

}  // namespace

void Clock::advance(size_t timeline) {
  ticks_.resize(std::max(ticks_.size(), timeline + 1));
  ++ticks_[timeline];
}

void Clock::join(const Clock& other) {
  ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
  for (size_t timeline = 0; timeline < other.ticks_.size(); ++timeline) {
    ticks_[timeline] = std::max(ticks_[timeline], other.ticks_[timeline]);
  }
}

int64_t Streams::now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

StreamId Streams::from_pool(int device, bool high_priority) {
  const std::lock_guard lock(mutex_);
  int& next = next_in_pool_[device][high_priority ? 1 : 0];
  const int slot = next;
  next = (next + 1) % per_pool_;
  return {device, 1 + (high_priority ? kPoolSlots : 0) + slot};
}

StreamId Streams::from_handle(int device, uint64_t handle) {
  const uint64_t number = (handle - kFirstHandle) / kHandleStep;
  if (handle % kHandleStep == 0 && number < uint64_t{kMaxDevices} * kFirstExternal) {
    return {static_cast<int>(number / kFirstExternal), static_cast<int>(number % kFirstExternal)};
  }
  const std::lock_guard lock(mutex_);
  std::vector<uint64_t>& known = external_handles_[device];
  const size_t position = std::find(known.begin(), known.end(), handle) - known.begin();
  if (position == kMostExternal) {
    throw std::runtime_error("ExternalStream: npu:" + std::to_string(device) + " has " +
                             std::to_string(kMostExternal) +
                             " streams with handles from elsewhere, and takes no more");
  }
  if (position == known.size()) {
    known.push_back(handle);
  }
  return {device, kFirstExternal + static_cast<int>(position)};
}

uint64_t Streams::handle(StreamId id) {
  if (id.index < kFirstExternal) {
    return kFirstHandle + (id.device * kFirstExternal + id.index) * kHandleStep;
  }
  const std::lock_guard lock(mutex_);
  return external_handles_[id.device][id.index - kFirstExternal];
}

bool Streams::exists(StreamId id) {
  if (id.index < kFirstExternal) {
    return id.index >= 0;
  }
  const std::lock_guard lock(mutex_);
  return id.index - kFirstExternal < std::ssize(external_handles_[id.device]);
}

bool Streams::is_high_priority(StreamId id) {
  return id.index > kPoolSlots && id.index < kFirstExternal;
}

bool is_external(StreamId id) { return id.index >= kFirstExternal; }

void Streams::record(StreamId id, Event& event) {
  const std::lock_guard lock(mutex_);
  Stream& recorded = stream(id);
  end_tick(recorded);
  event = recorded;
  event.time = std::max(event.time, now());
}

void Streams::wait(StreamId id, const Event& event) {
  const std::lock_guard lock(mutex_);
  Stream& waiting = stream(id);
  waiting.clock.join(event.clock);
  waiting.time = std::max(waiting.time, event.time);
}

void Streams::sleep(StreamId id, int64_t nanoseconds) {
  const std::lock_guard lock(mutex_);
  int64_t& time = stream(id).time;
  time = std::min(std::max(time, now()) + std::min(nanoseconds, kLatestTime), kLatestTime);
}

bool Streams::query(const Event& event) {
  std::unique_lock lock(mutex_);
  const bool over = event.time <= now();
  if (over) {
    host_.join(event.clock);
    lock.unlock();
    notify(&Listener::host_caught_up, /*waited=*/false);
  }
  return over;
}

bool Streams::query(StreamId id) {
  Event event;
  record(id, event);
  return query(event);
}

void Streams::synchronize(const Event& event) {
  std::unique_lock lock(mutex_);
  host_.join(event.clock);
  const int64_t time = event.time;
  lock.unlock();
  sleep_until(time);
  notify(&Listener::host_caught_up, /*waited=*/true);
}

void Streams::synchronize(StreamId id) {
  std::unique_lock lock(mutex_);
  Stream& awaited = stream(id);
  end_tick(awaited);
  host_.join(awaited.clock);
  const int64_t time = awaited.time;
  lock.unlock();
  sleep_until(time);
  notify(&Listener::host_caught_up, /*waited=*/true);
}

void Streams::synchronize_device(int device) {
  std::unique_lock lock(mutex_);
  int64_t time = 0;
  for (auto at = streams_.lower_bound({device, 0});
       at != streams_.end() && at->first.device == device; ++at) {
    end_tick(at->second);
    host_.join(at->second.clock);
    time = std::max(time, at->second.time);
  }
  lock.unlock();
  sleep_until(time);
  notify(&Listener::host_caught_up, /*waited=*/true);
}

bool Streams::is_ordered_after(StreamId id, const Event& event) {
  const std::lock_guard lock(mutex_);
  const size_t timeline = event.timeline;
  return std::max(stream(id).clock[timeline], host_[timeline]) >= event.clock[timeline];
}

void Streams::position(StreamId id, Event& next) {
  const std::lock_guard lock(mutex_);
  next = stream(id);
  end_tick(next);
}

void Streams::host_position(Clock& over) {
  const std::lock_guard lock(mutex_);
  over = host_;
}

Streams::Stream& Streams::stream(StreamId id) {
  const auto [at, added] = streams_.try_emplace(id);
  if (added) {
    at->second.timeline = streams_.size() - 1;
  }
  return at->second;
}

// The host gave the stream this work, so the work follows all that the host had waited for.
void Streams::end_tick(Stream& stream) {
  stream.clock.join(host_);
  stream.clock.advance(stream.timeline);
}

}  // namespace softnpu::device
