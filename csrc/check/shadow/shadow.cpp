#include "check/shadow/shadow.h"

#include <algorithm>
#include <cstring>

#include "base/sizes.h"
#include "check/shadow/contents.h"

namespace softnpu::check {
namespace {

// Poison takes the pages that it fills, and a larger block may never have been meant to get any.
constexpr int64_t kLargestPoisoned = 256 * kMiB;

// The card keeps small and large blocks in separate pools.
bool is_small(int64_t size) { return size <= kMiB; }

// These bound the checker's memory in a program that never waits.
constexpr size_t kMostGhosts = 256;
constexpr size_t kMostUploads = 256;

Finding::End end_of(const Access& access, const Actor& actor) {
  return {access.writes ? "writes" : "reads", actor.deed};
}

std::string_view rule_for(const Mark& earlier, const Deed& later) {
  if (!later.stream) {
    return earlier.writes ? "download-not-awaited" : "upload-overwritten";
  }
  return earlier.deed.collective ? "collective-not-awaited" : "stream-race";
}

}  // namespace

Actor Shadow::actor(const Deed& deed) {
  Actor actor{deed};
  streams_.host_position(actor.host);
  if (deed.stream) {
    streams_.position(*deed.stream, actor.position);
  } else {
    actor.position.clock = actor.host;
  }
  return actor;
}

void Shadow::allocate_empty(Address block, int64_t size, device::Place home,
                            const Deed& allocation) {
  const bool poisoned = size <= kLargestPoisoned;
  if (poisoned) {
    std::memset(bytes_at(block), kPoison, size);
  }
  const std::lock_guard lock(mutex_);
  Block& added = add_block(block, size, home);
  if (poisoned) {
    added.unwritten.suspect({block, size}, allocation);
  }
}

void Shadow::allocate_result(Address block, int64_t size, device::Place home, const Actor* writer,
                             Findings& found) {
  const std::lock_guard lock(mutex_);
  Block& added = add_block(block, size, home);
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

std::vector<Shadow::Ghost> Shadow::free(Address block, Findings& found) {
  const std::lock_guard lock(mutex_);
  const Blocks::node_type node = blocks_.extract(block);
  std::vector<Ghost> ghosts;
  if (node.empty()) {
    return ghosts;
  }
  const Block& freed = node.mapped();
  if (!freed.home) {
    settle([&](const Upload& upload) { return overlap(upload.footprint, {block, freed.size}); },
           found);
    return ghosts;
  }
  // The allocator holds the block until the recorded streams have caught up.
  const auto is_safe = [&](const History::Lane& lane, device::StreamId behind) {
    if (behind == lane.last.deed.stream) {
      return true;
    }
    device::Event position;
    streams_.position(behind, position);
    return position.clock[lane.timeline] >= lane.last.tick;
  };
  for (const History::Lane& lane : freed.history.lanes()) {
    if (!is_safe(lane, freed.home->stream) &&
        std::ranges::none_of(freed.recorded, [&](auto stream) { return is_safe(lane, stream); })) {
      ghosts.push_back({*freed.home, is_small(freed.size), allocations_, lane.timeline, lane.last});
    }
  }
  return ghosts;
}

void Shadow::haunt(const Ghost& ghost) {
  const std::lock_guard lock(mutex_);
  if (ghosts_.size() == kMostGhosts) {
    ghosts_.pop_front();
  }
  ghosts_.push_back(ghost);
}

std::optional<Deed> Shadow::touch(std::span<const Touch> touches, const Actor& actor,
                                  Findings& found) {
  const std::lock_guard lock(mutex_);
  std::optional<Deed> moved;
  for (const Touch& touch : touches) {
    const Footprint& footprint = touch.access.footprint;
    auto at = block_at(footprint.begin);
    if (at == blocks_.end() && touch.block != 0) {
      add_block(touch.block, touch.block_size, std::nullopt);
      at = block_at(footprint.begin);
    }
    if (at == blocks_.end() || footprint.end() > at->first + at->second.size) {
      continue;
    }
    access(at->second, touch.access, actor, found);
    if (touch.pinned) {
      touch_pinned(touch, actor, found);
    } else if (const std::optional<Deed> allocation = judge_values(at, touch, actor, found)) {
      moved = allocation;
    }
  }
  return moved;
}

std::optional<Deed> Shadow::judge_values(Blocks::iterator at, const Touch& touch,
                                         const Actor& actor, Findings& found) {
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
           {{"allocates", hole->allocation}, {"reads", actor.deed}},
           1});
    }
  }
  // What a write of unknown extent leaves in small integers could be taken for poison.
  if ((touch.fills && exact) || (touch.access.writes && touch.element.may_equal_poison)) {
    block.unwritten.clear(bytes);
  }
  return std::nullopt;
}

void Shadow::suspect(const Footprint& footprint, const Deed& allocation) {
  const std::lock_guard lock(mutex_);
  if (const auto at = block_at(footprint.begin);
      at != blocks_.end() && footprint.end() <= at->first + at->second.size) {
    at->second.unwritten.suspect(footprint, allocation);
  }
}

void Shadow::expose(const Footprint& footprint, const Deed& deed) {
  const std::lock_guard lock(mutex_);
  for (Upload& upload : uploads_) {
    if (overlap(upload.footprint, footprint)) {
      upload.exposure = deed;
    }
  }
}

bool Shadow::transfers_pending() {
  const std::lock_guard lock(mutex_);
  return !last_transfers_.empty();
}

void Shadow::settle_uploads(Findings& found) {
  const std::lock_guard lock(mutex_);
  if (last_transfers_.empty()) {
    return;
  }
  device::Clock host;
  streams_.host_position(host);
  settle([&](const Upload& upload) { return upload.mark.tick <= host[upload.timeline]; }, found);
  std::erase_if(last_transfers_, [&](const auto& last) { return last.second <= host[last.first]; });
}

void Shadow::draw_line(Findings& found) {
  const std::lock_guard lock(mutex_);
  settle([](const Upload& /*upload*/) { return true; }, found);
  ghosts_.clear();
}

void Shadow::clear() {
  const std::lock_guard lock(mutex_);
  blocks_.clear();
  ghosts_.clear();
  uploads_.clear();
  last_transfers_.clear();
}

Shadow::Block& Shadow::add_block(Address begin, int64_t size, std::optional<device::Place> home) {
  return blocks_.insert_or_assign(begin, Block{size, home, ++allocations_}).first->second;
}

Shadow::Blocks::iterator Shadow::block_at(Address address) {
  auto at = blocks_.upper_bound(address);
  if (at == blocks_.begin()) {
    return blocks_.end();
  }
  --at;
  return address < at->first + at->second.size ? at : blocks_.end();
}

void Shadow::access(Block& block, const Access& access, const Actor& actor, Findings& found) {
  const device::Event& position = actor.position;
  block.history.forget(actor.host);
  if (const Mark* earlier = block.history.race(access, position.clock)) {
    found.push_back(
        {rule_for(*earlier, actor.deed), "", {earlier->end(), end_of(access, actor)}, 1});
  }
  // What the host does is over before any later work starts.
  if (actor.deed.stream) {
    block.history.add(access, position.timeline,
                      {position.clock[position.timeline], access.writes, actor.deed});
    if (access.writes && !ghosts_.empty()) {
      meet_ghosts(block, actor, found);
    }
  }
}

// Which free block the card would pick depends on all that it has allocated, workspaces included.
// So any later block of the same pool counts as taking the ghost's place.
void Shadow::meet_ghosts(const Block& block, const Actor& writer, Findings& found) {
  if (!block.home) {
    return;
  }
  device::Event home;
  streams_.position(block.home->stream, home);
  std::erase_if(ghosts_, [&](const Ghost& ghost) {
    const auto is_over = [&](const device::Event& position) {
      return position.clock[ghost.timeline] >= ghost.use.tick;
    };
    if (ghost.home != block.home) {
      return false;
    }
    if (is_over(home)) {
      return true;
    }
    if (block.number <= ghost.allocations || is_small(block.size) != ghost.small ||
        is_over(writer.position)) {
      return false;
    }
    found.push_back({"freed-while-in-use",
                     "",
                     {ghost.use.end(), {"frees", ghost.free}, {"reuses", writer.deed}},
                     2});
    return true;
  });
}

void Shadow::touch_pinned(const Touch& touch, const Actor& actor, Findings& found) {
  const Footprint& footprint = touch.access.footprint;
  if (touch.access.writes) {
    settle([&](const Upload& upload) { return overlap(upload.footprint, footprint); }, found);
  }
  if (!touch.asynchronous) {
    return;
  }
  const size_t timeline = actor.position.timeline;
  const uint64_t tick = actor.position.clock[timeline];
  last_transfers_[timeline] = tick;
  if (!touch.access.writes) {
    const Upload* oldest = uploads_.size() == kMostUploads ? &uploads_.front() : nullptr;
    settle(
        [&](const Upload& upload) {
          return &upload == oldest ||
                 (upload.timeline == timeline && upload.footprint == footprint);
        },
        found);
    uploads_.push_back({footprint, digest(footprint), timeline, {tick, false, actor.deed}});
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
                       {upload.mark.end(), {"writes", upload.exposure.value_or(Deed())}},
                       upload.exposure ? 1U : 0U});
    }
    return true;
  });
}

}  // namespace softnpu::check
