// What plugs into the streams while some of them do not run work when it is called: those in a
// capture, and those held by an ExternalEvent.
#pragma once

#include <atomic>
#include <optional>
#include <string_view>
#include <variant>

#include "device/pending_work.h"

namespace softnpu::runtime {

class StreamHook {
 public:
  struct WholeDevice {
    int index;
  };
  using Awaited = std::variant<device::StreamId, const device::Event*, WholeDevice>;

  // These two return false for a call that they leave to device::Streams.
  virtual bool record(device::StreamId stream, device::Event& event) = 0;
  virtual bool wait(device::StreamId stream, const device::Event& event) = 0;
  virtual void forget(const device::Event& event) = 0;

  // Whether the work before it has run, and a wait until it has. Both throw in a capture.
  virtual bool has_run(const Awaited& awaited) = 0;
  virtual void wait_until_run(const Awaited& awaited) = 0;

  // Comes before work that is not a task, and so can be neither captured nor deferred.
  virtual void before_direct_work(device::StreamId stream, std::string_view what) = 0;

  // One of this thread's current streams, on any device, that is in a capture.
  virtual std::optional<device::StreamId> captured_stream() = 0;

  // Has each replay do some of the host's work at this point of such a stream.
  virtual void capture_host_work(device::StreamId stream,
                                 std::shared_ptr<const device::Work> work) = 0;

  // Comes before a storage's bytes move to another block. True if work that has not run may still
  // write them, so that only a task can move them. Throws if a replay would miss the move.
  virtual bool moves_by_task(device::StreamId stream, const void* block) = 0;

  // The pool of the capture that the stream is in, or 0.
  virtual uint64_t pool_of(device::StreamId stream) = 0;

 protected:
  ~StreamHook() = default;
};

// Null while every stream runs its work at once. A hook is never destroyed.
inline constinit std::atomic<StreamHook*> stream_hook = nullptr;

inline bool is_capturing(device::StreamId stream) {
  StreamHook* hook = stream_hook;
  return hook != nullptr && hook->pool_of(stream) != 0;
}

inline bool has_run(const StreamHook::Awaited& awaited) {
  StreamHook* hook = stream_hook;
  return hook == nullptr || hook->has_run(awaited);
}

inline void wait_until_run(const StreamHook::Awaited& awaited) {
  if (StreamHook* hook = stream_hook) {
    hook->wait_until_run(awaited);
  }
}

}  // namespace softnpu::runtime
