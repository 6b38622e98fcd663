#include <functional>
#include <stdexcept>
#include <thread>

#include "device/pending_work.h"
#include "matchers.h"

namespace {

using namespace softnpu::device;
using enum Command::Kind;

struct Call final : Work {
  explicit Call(std::function<void()> body) : body(std::move(body)) {}
  void run(StreamId /*stream*/) const override { body(); }
  std::string describe() const override { return ""; }
  std::function<void()> body;
};

struct QueuedStreams {
  Streams streams{32};
  PendingWork pending_work{streams};
  std::shared_ptr<Signal> signal = std::make_shared<Signal>();
  std::string log;

  void submit(const Command& step) {
    pending_work.add({&step, 1});
    pending_work.drain();
  }
  void submit(Command::Kind kind, int stream) { submit({kind, {0, stream}, signal}); }
  void submit(int stream, std::function<void()> body) {
    submit({kWork, {0, stream}, nullptr, std::make_shared<Call>(std::move(body))});
  }
  void note(int stream, char letter) {
    submit(stream, [this, letter] { log += letter; });
  }
};

}  // namespace

TEST_CASE("pending work holds only the waiting stream and orders it after the signal") {
  QueuedStreams machine;
  machine.submit(kAwaitAndClear, 1);
  machine.note(1, 'b');
  machine.submit(kAwaitAndClear, 1);
  machine.note(1, 'c');
  machine.note(2, 'a');
  REQUIRE(machine.log == "a");
  REQUIRE(machine.pending_work.holds({0, 1}));
  REQUIRE(!machine.pending_work.holds_device(1));
  machine.submit(kRaise, 2);
  REQUIRE(machine.log == "ab");
  REQUIRE(machine.streams.is_ordered_after({0, 1}, machine.signal->event));
  machine.pending_work.discard();
  machine.submit(kRaise, 2);
  REQUIRE(machine.log == "ab");
  REQUIRE(machine.pending_work.empty());
}

TEST_CASE("pending work runs the rest after an error") {
  QueuedStreams machine;
  machine.submit(kAwait, 1);
  machine.submit(1, [] { throw std::runtime_error("first"); });
  machine.note(1, 'a');
  REQUIRE_THROWS_WITH(machine.submit(kRaise, 2), doctest::Contains("first"));
  REQUIRE(machine.log == "a");
  REQUIRE(machine.pending_work.empty());
}

TEST_CASE("pending work keeps a streams order whichever thread drains") {
  QueuedStreams machine;
  std::jthread raiser([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      machine.submit(kRaise, 2);
      std::this_thread::yield();
    }
  });
  std::string expected;
  for (int step = 0; step < 200; ++step) {
    expected += static_cast<char>('a' + step % 26);
    machine.submit(kAwaitAndClear, 1);
    machine.note(1, expected.back());
  }
  while (machine.pending_work.holds({0, 1})) {
    std::this_thread::yield();
  }
  REQUIRE(machine.log == expected);
}
