#include "check/shadow/shadow.h"

#include <algorithm>
#include <cstring>

#include "base/sizes.h"
#include "check/shadow/contents.h"

namespace softnpu::check {
namespace {

// Poisoning makes a block's pages resident. A larger block may be one that the program never uses.
constexpr int64_t kLargestPoisoned = 256 * kMiB;

// The card keeps small and large blocks in separate pools.
bool is_small(int64_t size) { return size <= kMiB; }

// These bound the checker's memory in a program that never waits.
constexpr size_t kMostFreedUses = 256;
constexpr size_t kMostUploads = 256;

Finding::End end_of(const Access& access, const TimedOperation& timed) {
  return {access.writes ? "writes" : "reads", timed.operation};
}

card::RuleId rule_for(const Mark& earlier, const Operation& later) {
  if (!later.stream) {
    return earlier.writes ? card::RuleId("download-not-awaited")
                          : card::RuleId("upload-overwritten");
  }
  return earlier.operation.collective ? card::RuleId("collective-not-awaited")
                                      : card::RuleId("stream-race");
}

}  // namespace

TimedOperation Shadow::timed(const Operation& operation) {
  TimedOperation timed{operation};
  streams_.host_position(timed.host);
  if (operation.stream) {
    streams_.position(*operation.stream, timed.position);
  } else {
    timed.position.clock = timed.host;
  }
  return timed;
}

void Shadow::allocate_empty(Address block, int64_t size, device::Place home,
                            const Operation& allocation) {
  const bool poisoned = size <= kLargestPoisoned;
  if (poisoned) {
    std::memset(bytes_at(block), kPoison, size);
  }
  const std::lock_guard lock(mutex_);
  WatchedBlock& added = add_block(block, size, home);
  if (poisoned) {
    added.unwritten.suspect({block, size}, allocation);
  }
}

void Shadow::allocate_result(Address block, int64_t size, device::Place home,
                             const TimedOperation* writer, Findings& found) {
  const std::lock_guard lock(mutex_);
  WatchedBlock& added = add_block(block, size, home);
  if (writer != nullptr) {
    access(added, {{block, size}, /*writes=*/true}, *writer, found);
  }
}

void Shadow::record_stream(Address data, device::StreamId stream) {
  const std::lock_guard lock(mutex_);
  if (const auto at = block_at(data);
      at != blocks_.end() && std::ranges::count(at->second.recorded, stream) == 0) {
    at->second.recorded.push_back(stream);
  }
}

std::vector<Shadow::FreedBlockUse> Shadow::free(Address block, Findings& found) {
  const std::lock_guard lock(mutex_);
  const Blocks::node_type node = blocks_.extract(block);
  std::vector<FreedBlockUse> freed_uses;
  if (node.empty()) {
    return freed_uses;
  }
  const WatchedBlock& freed = node.mapped();
  if (!freed.home) {
    settle([&](const Upload& upload) { return overlap(upload.footprint, {block, freed.size}); },
           found);
    return freed_uses;
  }
  // The allocator holds the block until the recorded streams have caught up.
  const auto is_safe = [&](const History::Lane& lane, device::StreamId behind) {
    if (behind == lane.last.operation.stream) {
      return true;
    }
    device::Event position;
    streams_.position(behind, position);
    return position.clock[lane.timeline] >= lane.last.tick;
  };
  for (const History::Lane& lane : freed.history.lanes()) {
    if (!is_safe(lane, freed.home->stream) &&
        std::ranges::none_of(freed.recorded, [&](auto stream) { return is_safe(lane, stream); })) {
      freed_uses.push_back(
          {*freed.home, is_small(freed.size), allocations_, lane.timeline, lane.last});
    }
  }
  return freed_uses;
}

void Shadow::track_freed(const FreedBlockUse& freed_use) {
  const std::lock_guard lock(mutex_);
  if (freed_uses_.size() == kMostFreedUses) {
    freed_uses_.pop_front();
  }
  freed_uses_.push_back(freed_use);
}

std::optional<Operation> Shadow::touch(std::span<const Touch> touches, const TimedOperation& timed,
                                       Findings& found) {
  const std::lock_guard lock(mutex_);
  std::optional<Operation> moved;
  for (const Touch& touch : touches) {
    const Footprint& footprint = touch.access.footprint;
    auto at = block_at(footprint.begin);
    if (at == blocks_.end() && touch.block != 0) {
      add_block(touch.block, touch.block_size, std::nullopt);
      at = block_at(footprint.begin);
    }
    if (at == blocks_.end() || footprint.end() > at->first + at->second.size) {
      if (touch.graph_block != 0) {
        access(graph_blocks_[touch.graph_block], touch.access, timed, found);
      }
      continue;
    }
    access(at->second, touch.access, timed, found);
    if (touch.pinned) {
      touch_pinned(touch, timed, found);
    } else if (const std::optional<Operation> allocation = check_values(at, touch, timed, found)) {
      moved = allocation;
    }
  }
  return moved;
}

std::optional<Operation> Shadow::check_values(Blocks::iterator at, const Touch& touch,
                                              const TimedOperation& timed, Findings& found) {
  auto& [begin, block] = *at;
  // A tiled view counts only if it is the whole storage, though any may move unwritten bytes.
  const Footprint whole{begin, block.size};
  const bool tiled = touch.logical_size != 0;
  const Footprint& bytes = tiled ? whole : touch.access.footprint;
  const bool exact = !tiled || touch.access.footprint == Footprint{begin, touch.logical_size};

  if (touch.values == Touch::Values::kMoved) {
    if (const auto hole = block.unwritten.find(bytes, touch.element)) {
      return hole->allocation;
    }
  } else if (touch.values == Touch::Values::kUsed && exact) {
    if (const auto hole = block.unwritten.find(bytes, touch.element)) {
      found.push_back(
          {"unwritten-read",
           "from byte " + std::to_string(hole->at - begin) + " of " + std::to_string(block.size),
           {{"allocates", hole->allocation}, {"reads", timed.operation}},
           1});
    }
  }
  // A small integer can equal the poison, so a write of unknown extent counts as filling them all.
  if ((touch.fills && exact) || (touch.access.writes && touch.element.may_equal_poison)) {
    block.unwritten.clear(bytes);
  }
  return std::nullopt;
}

void Shadow::suspect(const Footprint& footprint, const Operation& allocation) {
  const std::lock_guard lock(mutex_);
  if (const auto at = block_at(footprint.begin);
      at != blocks_.end() && footprint.end() <= at->first + at->second.size) {
    at->second.unwritten.suspect(footprint, allocation);
  }
}

void Shadow::expose(const Footprint& footprint, const Operation& operation) {
  const std::lock_guard lock(mutex_);
  for (Upload& upload : uploads_) {
    if (overlap(upload.footprint, footprint)) {
      upload.exposure = operation;
    }
  }
}

bool Shadow::transfers_pending() {
  const std::lock_guard lock(mutex_);
  return !last_transfers_.empty();
}

void Shadow::host_caught_up(Findings& found) {
  const std::lock_guard lock(mutex_);
  if (last_transfers_.empty() && graph_blocks_.empty()) {
    return;
  }
  device::Clock host;
  streams_.host_position(host);
  for (auto at = graph_blocks_.begin(); at != graph_blocks_.end();) {
    at->second.history.forget(host);
    at = at->second.history.lanes().empty() ? graph_blocks_.erase(at) : std::next(at);
  }
  settle([&](const Upload& upload) { return upload.mark.tick <= host[upload.timeline]; }, found);
  std::erase_if(last_transfers_, [&](const auto& last) { return last.second <= host[last.first]; });
}

void Shadow::end_section(Findings& found) {
  const std::lock_guard lock(mutex_);
  settle([](const Upload& /*upload*/) { return true; }, found);
  freed_uses_.clear();
}

void Shadow::clear() {
  const std::lock_guard lock(mutex_);
  blocks_.clear();
  graph_blocks_.clear();
  freed_uses_.clear();
  uploads_.clear();
  last_transfers_.clear();
}

Shadow::WatchedBlock& Shadow::add_block(Address begin, int64_t size,
                                        std::optional<device::Place> home) {
  return blocks_.insert_or_assign(begin, WatchedBlock{size, home, ++allocations_}).first->second;
}

Shadow::Blocks::iterator Shadow::block_at(Address address) {
  auto at = blocks_.upper_bound(address);
  if (at == blocks_.begin()) {
    return blocks_.end();
  }
  --at;
  return address < at->first + at->second.size ? at : blocks_.end();
}

void Shadow::access(WatchedBlock& block, const Access& access, const TimedOperation& timed,
                    Findings& found) {
  const device::Event& position = timed.position;
  block.history.forget(timed.host);
  if (const Mark* earlier = block.history.race(access, position.clock)) {
    found.push_back(
        {rule_for(*earlier, timed.operation), "", {earlier->end(), end_of(access, timed)}, 1});
  }
  // What the host does is over before any later work starts.
  if (timed.operation.stream) {
    block.history.add(access, position.timeline,
                      {position.clock[position.timeline], access.writes, timed.operation});
    if (access.writes && !freed_uses_.empty()) {
      check_reuse(block, timed, found);
    }
  }
}

// Which free block the card would pick depends on all that it has allocated, workspaces included.
// So any later block of the same pool counts as taking the freed one's place.
void Shadow::check_reuse(const WatchedBlock& block, const TimedOperation& writer, Findings& found) {
  if (!block.home) {
    return;
  }
  device::Event home;
  streams_.position(block.home->stream, home);
  std::erase_if(freed_uses_, [&](const FreedBlockUse& freed_use) {
    const auto is_over = [&](const device::Event& position) {
      return position.clock[freed_use.timeline] >= freed_use.use.tick;
    };
    if (freed_use.home != block.home) {
      return false;
    }
    if (is_over(home)) {
      return true;
    }
    if (block.number <= freed_use.allocations || is_small(block.size) != freed_use.small ||
        is_over(writer.position)) {
      return false;
    }
    found.push_back({"freed-while-in-use",
                     "",
                     {freed_use.use.end(), {"frees", freed_use.free}, {"reuses", writer.operation}},
                     2});
    return true;
  });
}

void Shadow::touch_pinned(const Touch& touch, const TimedOperation& timed, Findings& found) {
  const Footprint& footprint = touch.access.footprint;
  if (touch.access.writes) {
    settle([&](const Upload& upload) { return overlap(upload.footprint, footprint); }, found);
  }
  if (!touch.asynchronous) {
    return;
  }
  const size_t timeline = timed.position.timeline;
  const uint64_t tick = timed.position.clock[timeline];
  last_transfers_[timeline] = tick;
  if (!touch.access.writes) {
    const Upload* oldest = uploads_.size() == kMostUploads ? &uploads_.front() : nullptr;
    settle(
        [&](const Upload& upload) {
          return &upload == oldest ||
                 (upload.timeline == timeline && upload.footprint == footprint);
        },
        found);
    uploads_.push_back({footprint, digest(footprint), timeline, {tick, false, timed.operation}});
  }
}

// Stops watching some uploads, and reports those whose bytes have changed.
template <class Which>
void Shadow::settle(const Which& which, Findings& found) {
  std::erase_if(uploads_, [&](const Upload& upload) {
    if (!which(upload)) {
      return false;
    }
    if (digest(upload.footprint) != upload.digest) {
      found.push_back({"upload-overwritten",
                       "its bytes changed unseen, through NumPy or a pointer",
                       {upload.mark.end(), {"writes", upload.exposure.value_or(Operation())}},
                       upload.exposure ? 1U : 0U});
    }
    return true;
  });
}

}  // namespace softnpu::check
