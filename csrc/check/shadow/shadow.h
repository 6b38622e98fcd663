// What the checker knows of every live block of device or pinned memory, and the hazards that
// follow from it.
#pragma once

#include <deque>

#include "check/shadow/history.h"
#include "check/shadow/unwritten.h"
#include "device/memory/snapshot.h"

namespace softnpu::check {

// An operation, and what the program has ordered before it.
struct TimedOperation {
  Operation operation;
  device::Event position;  // for the host, its clock is all that counts
  device::Clock host;
};

// One operand.
struct Touch {
  enum class Values { kIgnored, kMoved, kUsed };

  Access access;
  Values values = Values::kIgnored;  // what the operator does with the old values
  bool fills = false;                // every byte is surely written
  Element element;
  // Of a tiled storage, whose bytes do not lie at the footprint; 0 for a plain one.
  int64_t logical_size = 0;
  bool pinned = false;
  bool asynchronous = false;  // a transfer that the host does not wait for
  // The block that holds it, if the allocator will report that block's free. A block allocated
  // before the checker started is watched from its first use.
  Address block = 0;
  int64_t block_size = 0;
  uintptr_t graph_block = 0;  // in a replay: see runtime::block_of_graph()
};

// Thread-safe. Create it after the streams: it locks their ForkSafeMutex while it holds its own.
class Shadow {
 public:
  // A side stream's last use of a block that was freed with no record_stream.
  struct FreedBlockUse {
    device::Place home;
    bool small;
    uint64_t allocations;  // the count at the free: only a later allocation can reuse the block
    size_t timeline;
    Mark use;
    Operation free;
  };

  explicit Shadow(device::Streams& streams) : streams_(streams) {}

  TimedOperation timed(const Operation& operation);

  // A block whose bytes nothing has written. It is filled with poison.
  void allocate_empty(Address block, int64_t size, device::Place home, const Operation& allocation);
  // A block that `writer` fills, if there is one.
  void allocate_result(Address block, int64_t size, device::Place home,
                       const TimedOperation* writer, Findings& found);
  void record_stream(Address data, device::StreamId stream);
  // Returns the uses that nothing has waited for. The caller adds the line of the free, which is
  // costly to learn, and passes each to track_freed().
  std::vector<FreedBlockUse> free(Address block, Findings& found);
  void track_freed(const FreedBlockUse& freed_use);

  // Call it before the work runs. If unwritten bytes are moved, it returns their allocation, to be
  // given to suspect() with each place that they may have gone to.
  std::optional<Operation> touch(std::span<const Touch> touches, const TimedOperation& timed,
                                 Findings& found);
  void suspect(const Footprint& footprint, const Operation& allocation);

  // Notes that the host can now write these bytes without an operator, as through a NumPy array.
  void expose(const Footprint& footprint, const Operation& operation);
  bool transfers_pending();
  // Call it after each wait of the host: uploads that are now over must not have changed.
  void host_caught_up(Findings& found);

  // Ends a section of the program, such as a test, so that its hazards are not blamed on the next.
  void end_section(Findings& found);
  void clear();

 private:
  struct WatchedBlock {
    int64_t size = 0;
    std::optional<device::Place> home;
    uint64_t number = 0;  // among allocations
    std::vector<device::StreamId> recorded;
    History history;
    Unwritten unwritten;
  };
  using Blocks = std::map<Address, WatchedBlock>;

  struct Upload {
    Footprint footprint;
    uint64_t digest;
    size_t timeline;
    Mark mark;
    std::optional<Operation> exposure;
  };

  WatchedBlock& add_block(Address begin, int64_t size, std::optional<device::Place> home);
  Blocks::iterator block_at(Address address);
  static std::optional<Operation> check_values(Blocks::iterator at, const Touch& touch,
                                               const TimedOperation& timed, Findings& found);
  void access(WatchedBlock& block, const Access& access, const TimedOperation& timed,
              Findings& found);
  void check_reuse(const WatchedBlock& block, const TimedOperation& writer, Findings& found);
  void touch_pinned(const Touch& touch, const TimedOperation& timed, Findings& found);
  template <class Which>
  void settle(const Which& which, Findings& found);

  ForkSafeMutex mutex_;
  device::Streams& streams_;
  Blocks blocks_;
  std::map<uintptr_t, WatchedBlock> graph_blocks_;  // a graph's intermediates, which no tensor owns
  uint64_t allocations_ = 0;
  std::deque<FreedBlockUse> freed_uses_;
  std::deque<Upload> uploads_;
  std::map<size_t, uint64_t> last_transfers_;  // a tick for each timeline
};

}  // namespace softnpu::check
