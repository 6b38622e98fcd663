// What the collectives need of a transport. gloo.h provides it.
#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace softnpu::hccl {

using Bytes = std::span<std::byte>;
using Duration = std::chrono::milliseconds;
using Clock = std::chrono::steady_clock;

// How often a wait looks whether it should go on.
inline constexpr Duration kTick{100};

// A deadline counts nanoseconds in 64 bits, so a longer limit is cut to this.
inline constexpr Duration kLongestWait = std::chrono::years(10);

// Never zero, which a wire would take as no limit.
inline Duration left_until(Clock::time_point deadline) {
  return std::max(std::chrono::ceil<Duration>(deadline - Clock::now()), Duration(1));
}

// A send or a receive that has been posted.
class Message {
 public:
  virtual ~Message() = default;
  // Throws if the peer is lost. Running out of time closes the whole wire. `check` is called at
  // every tick, and ends the wait by throwing.
  virtual void wait(Duration timeout, c10::function_ref<void()> check) = 0;
};

// Connections among some ranks. It borrows the bytes that it is given. Between two ranks, messages
// of one tag match in order, and must have the same size. Tags are above zero. One thread at a time
// uses it.
class Wire {
 public:
  virtual ~Wire() = default;
  virtual std::unique_ptr<Message> send(Bytes bytes, int peer, int tag) = 0;
  virtual std::unique_ptr<Message> receive(Bytes bytes, int peer, int tag) = 0;
};

// Where the ranks of a group find each other. Thread-safe.
class Network {
 public:
  struct Mesh {
    std::string key;  // the same on all of its ranks, and never used before
    int rank;
    int size;
    bool on_one_host;
    Duration timeout;
  };

  virtual ~Network() = default;
  // A store may outlive a group's connections, and then holds their keys. So each rank renews
  // whenever it starts afresh, and keys begin with the number of times that it has.
  virtual void renew(int rank) = 0;
  virtual int64_t generation() const = 0;
  virtual void publish(const std::string& key, const std::string& text) = 0;
  virtual std::optional<std::string> look_up(const std::string& key) = 0;
  virtual std::unique_ptr<Wire> connect(const Mesh& mesh, const std::atomic<bool>& cancelled) = 0;
};

}  // namespace softnpu::hccl
