// Queues the work that a stream is given while it waits for a signal that is not yet raised. The
// work runs in order, on the thread that raises the signal.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "device/streams.h"

namespace softnpu::device {

class Work {
 public:
  virtual ~Work() = default;
  virtual void run(StreamId stream) const = 0;
  virtual std::string describe() const = 0;
};

// An event that may be waited for before its stream has reached it.
struct Signal {
  Event event;
  std::atomic<uint64_t> round = 0;  // the last in which it was raised; 0 while it is clear
};

struct Command {
  enum class Kind { kWork, kRaise, kAwait, kAwaitAndClear, kClear };

  Kind kind;
  StreamId stream;
  std::shared_ptr<Signal> signal;
  std::shared_ptr<const Work> work;
  uint64_t round = 1;  // tells the uses of one signal apart

  bool is_wait() const { return kind == Kind::kAwait || kind == Kind::kAwaitAndClear; }
};

// Thread-safe. It holds no lock while work runs or is destroyed.
class PendingWork {
 public:
  explicit PendingWork(Streams& streams) : streams_(streams) {}

  void add(std::span<const Command> steps);
  // Runs all that can run. If some of it throws, the rest still runs, and then the first error is
  // rethrown.
  void drain();
  void discard();

  bool empty() const { return size_ == 0; }
  bool holds(StreamId stream);
  bool holds_device(int device);

  // Runs a step that nothing holds up, on `stream` in place of its own.
  void perform(const Command& step, StreamId stream);

 private:
  struct Entry {
    uint64_t number;
    Command step;
    bool running = false;
  };

  Entry* claim_next();
  void retire(StreamId stream);

  Streams& streams_;
  std::mutex mutex_;
  std::mutex signal_events_;
  std::map<StreamId, std::deque<Entry>> queues_;  // none is empty
  std::atomic<size_t> size_ = 0;
  uint64_t added_ = 0;
};

}  // namespace softnpu::device
