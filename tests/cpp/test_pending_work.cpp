#include <functional>
#include <stdexcept>
#include <thread>

#include "check.h"
#include "device/pending_work.h"

namespace {

using namespace softnpu::device;
using enum Command::Kind;

struct Call final : Work {
  explicit Call(std::function<void()> body) : body(std::move(body)) {}
  void run(StreamId /*stream*/) const override { body(); }
  std::string describe() const override { return ""; }
  std::function<void()> body;
};

struct Machine {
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

TEST(pending_work_holds_only_the_waiting_stream_and_orders_it_after_the_signal) {
  Machine machine;
  machine.submit(kAwaitAndClear, 1);
  machine.note(1, 'b');
  machine.submit(kAwaitAndClear, 1);
  machine.note(1, 'c');
  machine.note(2, 'a');
  CHECK(machine.log == "a" && machine.pending_work.holds({0, 1}) &&
        !machine.pending_work.holds_device(1));
  machine.submit(kRaise, 2);
  CHECK(machine.log == "ab" && machine.streams.is_ordered_after({0, 1}, machine.signal->event));
  machine.pending_work.discard();
  machine.submit(kRaise, 2);
  CHECK(machine.log == "ab" && machine.pending_work.empty());
}

TEST(pending_work_runs_the_rest_after_an_error) {
  Machine machine;
  machine.submit(kAwait, 1);
  machine.submit(1, [] { throw std::runtime_error("first"); });
  machine.note(1, 'a');
  CHECK_THROWS("first", machine.submit(kRaise, 2));
  CHECK(machine.log == "a" && machine.pending_work.empty());
}

TEST(pending_work_keeps_a_streams_order_whichever_thread_drains) {
  Machine machine;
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
  CHECK(machine.log == expected);
}
