#include <bitset>
#include <random>
#include <thread>

#include "device/streams.h"
#include "matchers.h"

namespace softnpu::device {
namespace {

TEST_CASE("streams come round robin and keep their handles") {
  Streams streams(8);
  const StreamId first = streams.from_pool(1, false);
  for (int more = 0; more < 7; ++more) {
    REQUIRE(streams.from_pool(1, false) != first);
  }
  REQUIRE(Streams::is_high_priority(streams.from_pool(1, true)));
  REQUIRE(streams.from_pool(1, false) == first);
  REQUIRE(streams.from_handle(0, streams.handle(first)) == first);

  const StreamId external = streams.from_handle(2, 0x1234);
  REQUIRE(streams.exists(external));
  REQUIRE(!streams.exists({2, external.index + 1}));
  REQUIRE(streams.handle(external) == 0x1234);
  REQUIRE(streams.from_handle(2, 0x1234) == external);
}

TEST_CASE("streams pass a sleep on to those that wait") {
  Streams streams(32);
  const int64_t start = Streams::now();
  streams.sleep({0, 1}, INT64_MAX);
  Event event;
  streams.record({0, 1}, event);
  streams.wait({0, 2}, event);
  REQUIRE(!streams.query(event));
  REQUIRE(!streams.query(StreamId{0, 2}));
  REQUIRE(streams.query(StreamId{0, 3}));
  streams.sleep({1, 0}, 5'000'000);
  streams.synchronize_device(1);
  REQUIRE(Streams::now() - start >= 5'000'000);
}

TEST_CASE("streams serve threads at once") {
  Streams streams(8);
  std::atomic<int> ordered = 0;
  {
    std::vector<std::jthread> threads(4);
    for (int thread = 0; thread < 4; ++thread) {
      threads[thread] = std::jthread([&, thread] {
        for (int step = 0; step < 200; ++step) {
          const StreamId first = streams.from_pool(step % 2, false);
          const StreamId second = streams.from_handle(0, 0x1000 + thread + step % 5);
          Event event;
          streams.record(first, event);
          streams.wait(second, event);
          ordered += streams.is_ordered_after(second, event) && streams.query(first) ? 1 : 0;
          streams.synchronize_device(step % 2);
        }
      });
    }
  }
  REQUIRE(ordered == 800);
}

// The other statement of happens-before: each timeline carries the set of events that it follows.
TEST_CASE("streams order events as explicit sets do") {
  constexpr int kStreams = 6;
  using Seen = std::bitset<128>;
  const auto id = [](size_t n) {
    return StreamId{static_cast<int>(n % 2), static_cast<int>(n / 2)};
  };
  for (int seed = 0; seed < 50; ++seed) {
    std::mt19937 random(seed);
    Streams streams(32);
    std::vector<Event> events;
    std::vector<Seen> before_event;
    std::array<Seen, kStreams> before_stream;
    Seen before_host;
    while (events.size() < Seen().size()) {
      const size_t stream = random() % kStreams;
      const size_t event = events.empty() ? 0 : random() % events.size();
      const unsigned choice = events.empty() ? 0 : random() % 40;
      if (choice < 20) {
        before_stream[stream].set(events.size()) |= before_host;
        before_event.push_back(before_stream[stream]);
        streams.record(id(stream), events.emplace_back());
      } else if (choice < 36) {
        streams.wait(id(stream), events[event]);
        before_stream[stream] |= before_event[event];
      } else if (choice < 38) {
        streams.synchronize(events[event]);
        before_host |= before_event[event];
      } else if (choice < 39) {
        streams.synchronize(id(stream));
        before_host |= before_stream[stream];
      } else {
        streams.synchronize_device(0);
        before_host |= before_stream[0] | before_stream[2] | before_stream[4];
      }
      for (size_t each = 0; each < events.size(); ++each) {
        REQUIRE(streams.is_ordered_after(id(stream), events[each]) ==
                (before_stream[stream] | before_host)[each]);
      }
    }
  }
}

}  // namespace
}  // namespace softnpu::device
