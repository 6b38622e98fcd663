// Point-to-point transfers. Posting one never waits for the peer: each direction to each peer is a
// lane, with a thread and a communicator of its own.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>

#include "hccl/communicator.h"

namespace softnpu::hccl {

enum class Direction { kSend, kReceive };

// Thread-safe.
class Transfer {
 public:
  struct Order {
    Direction direction;
    Route route;
    const void* operand;  // the address by which a replayed graph finds it
    Claim claim;
    Duration timeout;
    // Runs on the lane once the bytes have moved. What it captures keeps them alive until a wait.
    std::function<void()> deliver;
  };

  explicit Transfer(Order order) : order_(std::move(order)) {}

  bool is_over() const;
  std::exception_ptr error() const;
  // Throws the transfer's error, or one of its own after `timeout`.
  void wait(std::optional<Duration> timeout = std::nullopt);
  // Runs `callback` once it is over: now, or on the lane. It may wait for others, or close them.
  void then(std::function<void()> callback);

 private:
  friend class Transfers;

  void end(std::exception_ptr error);
  bool wait_until(Clock::time_point deadline);

  Order order_;
  mutable std::mutex mutex_;
  std::condition_variable ended_;
  bool over_ = false;
  std::atomic<bool> waited_ = false;
  std::atomic<bool> given_up_ = false;  // by Ctrl-C, so closing does not wait for it
  std::exception_ptr error_;
  std::vector<std::function<void()>> callbacks_;
};

// Thread-safe.
class Transfers {
 public:
  Transfers(std::shared_ptr<Network> network, std::string title, int rank);
  ~Transfers();

  std::shared_ptr<Transfer> post(Transfer::Order order);

  // Waits for the transfers that `chosen` picks, and throws for one that failed unnoticed.
  void finish(c10::function_ref<bool(const Transfer::Order&)> chosen);

  // Gives what is in flight `grace` to end, fails the rest, and drops the connections.
  void close(Duration grace);

  // Waits for the threads of the lanes that one of their own callbacks closed.
  static void join_self_closed();

 private:
  struct Lane;
  using Queue = std::deque<std::shared_ptr<Transfer>>;

  Lane& lane(Direction direction, int peer);
  void serve(Lane& lane);
  bool move_next(Lane& lane);
  void match_own();
  std::vector<std::shared_ptr<Transfer>> reap();

  std::shared_ptr<Network> network_;
  std::string title_;
  int rank_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::map<std::pair<Direction, int>, std::shared_ptr<Lane>> lanes_;
  std::map<Direction, Queue> own_;  // to and from this rank itself
  std::vector<std::shared_ptr<Transfer>> in_flight_;
};

}  // namespace softnpu::hccl
