#include "device/memory/ledger.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <utility>

#include "base/rounding.h"
#include "device/memory/usage_file.h"

namespace softnpu::device {
namespace {

constexpr int64_t kSmallestBlock = 512;
constexpr int64_t kLargestSmallBlock = kMiB;
constexpr int64_t kSmallSegment = 2 * kMiB;
constexpr int64_t kLargestSharingBlock = 10 * kMiB;
constexpr int64_t kFirstAddress = 0x12c000000000;

bool is_small(int64_t block_size) { return block_size <= kLargestSmallBlock; }

bool is_expandable(const Ledger::Charge* block) { return block->segment->granule != 0; }

}  // namespace

Ledger::Ledger(int64_t capacity, int64_t padding, const AllocatorConfig& config)
    : capacity_(capacity), padding_(padding), next_address_(kFirstAddress) {
  configure(config);
}

void Ledger::configure(const AllocatorConfig& config) {
  if (config.memory_fraction != config_.memory_fraction) {
    fraction = config.memory_fraction;
  }
  config_ = config;
  const bool limited = config.max_split_size != AllocatorConfig::kUnlimited;
  statistics.max_split_size = limited ? config.max_split_size : -1;
}

Ledger::Account* Ledger::open_account(Place place) {
  Account& account = accounts_.emplace_back();
  account.small.small = true;
  account.small.place = account.large.place = place;
  return &account;
}

Ledger::Charge* Ledger::charge(Account& account, int64_t nbytes) {
  int64_t size = block_size_for(nbytes);
  const bool small = is_small(size);
  Pool& pool = small ? account.small : account.large;
  Charge* block = cached_block(pool, size);
  if (block == nullptr) [[unlikely]] {
    collect_garbage();
    block = config_.expandable_segments && config_.caching
                ? expand(pool, size)
                : add_segment(pool, segment_size_for(nbytes));
    if (block == nullptr) {
      return nullptr;
    }
    if (!config_.caching) {
      return pool.blocks.take(block, block->size);
    }
  }

  const int64_t rest = block->size - size;
  const bool expandable = is_expandable(block);
  const bool splits =
      small || expandable ? rest >= kSmallestBlock : rest > kMiB && size < config_.max_split_size;
  size = splits ? size : block->size;
  if (!expandable) {
    const bool was_split = !block->is_whole_segment();
    statistics.inactive_split.change(small, (splits ? 1 : 0) - (was_split ? 1 : 0));
    statistics.inactive_split_bytes.change(small, was_split ? -size : block->size - size);
  }
  block = pool.blocks.take(block, size);
  block->requested = nbytes;
  block->allocated = true;
  block->origin = origin;

  statistics.allocation.change(small, 1);
  statistics.allocated_bytes.change(small, size);
  statistics.active.change(small, 1);
  statistics.active_bytes.change(small, size);
  statistics.requested_bytes.change(small, nbytes);
  block->oversize = size >= config_.max_split_size;
  if (block->oversize) {
    statistics.oversize_allocations.change(1);
  }
  note("alloc", block->address, nbytes, pool.place);
  return block;
}

bool Ledger::has_cached_block(Account& account, int64_t nbytes) const {
  const int64_t size = block_size_for(nbytes);
  return cached_block(is_small(size) ? account.small : account.large, size) != nullptr;
}

void Ledger::request_free(Charge* charge) {
  if (!config_.caching) {
    return;
  }
  const Pool& pool = *charge->segment->pool;
  charge->allocated = false;
  statistics.allocation.change(pool.small, -1);
  statistics.allocated_bytes.change(pool.small, -charge->size);
  if (charge->oversize) {
    statistics.oversize_allocations.change(-1);
  }
  note("free_requested", charge->address, charge->requested, pool.place);
}

void Ledger::complete_free(Charge* charge) {
  Pool& pool = *charge->segment->pool;
  if (!config_.caching) {
    remove_segment(pool.blocks.give_back(charge));
    return;
  }
  note("free_completed", charge->address, charge->requested, pool.place);
  statistics.active.change(pool.small, -1);
  statistics.active_bytes.change(pool.small, -charge->size);
  statistics.requested_bytes.change(pool.small, -charge->requested);
  charge->origin.reset();
  charge->segment->last_use = ++frees_;

  const int64_t size = charge->size;
  const int neighbours = (charge->previous->free ? 1 : 0) + (charge->next->free ? 1 : 0);
  const Charge* merged = pool.blocks.give_back(charge);
  if (!is_expandable(merged)) {
    const bool split = !merged->is_whole_segment();
    statistics.inactive_split.change(pool.small, (split ? 1 : 0) - neighbours);
    statistics.inactive_split_bytes.change(pool.small, split ? size : size - merged->size);
  }
}

void Ledger::release_cache() {
  ++statistics.num_sync_all_streams;
  for (Account& account : accounts_) {
    if (account.small.place.pool == 0) {
      release_cache(account);
    }
  }
  release_closed_accounts();
}

void Ledger::release_cache(Account& account) {
  for (Pool* pool : {&account.large, &account.small}) {
    const auto& cached = pool->blocks.free_blocks();
    for (Charge* block : std::vector(cached.begin(), cached.end())) {
      if (is_expandable(block)) {
        shrink(block);
      } else if (block->is_whole_segment()) {
        remove_segment(block);
      }
    }
  }
}

void Ledger::release_closed_accounts() {
  for (Account& account : accounts_) {
    if (account.closed) {
      release_cache(account);
    }
  }
  const auto is_empty = [](const Pool& pool) {
    bool empty = true;
    for (const List::Segment& segment : pool.blocks.segments()) {
      segment.for_each_block([&](const Charge& block) { empty = empty && block.unmapped; });
    }
    return empty;
  };
  accounts_.remove_if([&](const Account& account) {
    return account.closed && is_empty(account.small) && is_empty(account.large);
  });
}

int64_t Ledger::block_size_for(int64_t nbytes) const {
  const int64_t size = nbytes + padding_;
  const int magnitude = static_cast<int>(std::bit_width(static_cast<uint64_t>(size))) - 1;
  const int64_t divisions = config_.roundup_divisions[std::clamp(magnitude - 20, 0, 15)];
  if (divisions > 1 && size > kSmallestBlock * divisions) {
    return round_up(size, (int64_t{1} << magnitude) / divisions);
  }
  return round_up(size, kSmallestBlock);
}

int64_t Ledger::segment_size_for(int64_t nbytes) const {
  const int64_t size = block_size_for(nbytes);
  if (!config_.caching) {
    return size;
  }
  const bool shares = size < kLargestSharingBlock || config_.gigabyte_pages;
  return round_up(size, shares ? granule(is_small(size)) : kSmallSegment);
}

int64_t Ledger::granule(bool small) const {
  return small ? kSmallSegment : config_.gigabyte_pages ? kGiB : config_.large_segment_size;
}

Ledger::Charge* Ledger::cached_block(Pool& pool, int64_t size) const {
  Charge* block = pool.blocks.best_fit(size);
  if (block == nullptr || block->size < config_.max_split_size || is_expandable(block)) {
    return block;
  }
  // An oversize block is never split, so it goes only to a request that nearly fills it.
  const bool fills =
      size >= config_.max_split_size && block->size < size + config_.max_non_split_rounding;
  return fills ? block : nullptr;
}

Ledger::Charge* Ledger::add_segment(Pool& pool, int64_t size) {
  if (size > allowed() - reserved_) {
    return nullptr;
  }
  Charge* block = pool.blocks.add_segment(std::exchange(next_address_, next_address_ + size), size);
  block->segment->pool = &pool;
  block->segment->origin = origin;
  block->segment->oversize = size >= config_.max_split_size;
  count_segment(*block, 1);
  note("segment_alloc", block->address, size, pool.place);
  return block;
}

void Ledger::remove_segment(Charge* whole) {
  Pool& pool = *whole->segment->pool;
  count_segment(*whole, -1);
  note("segment_free", whole->address, whole->size, pool.place);
  pool.blocks.remove_segment(whole);
}

// Maps granules into the lowest run of holes and free blocks that can hold `size`.
Ledger::Charge* Ledger::expand(Pool& pool, int64_t size) {
  const auto needed_in = [&](const Charge* hole, int64_t have) {
    return std::min(hole->size, round_up(size - have, hole->segment->granule));
  };
  const auto free_before = [](const Charge* hole) {
    return hole->previous->free ? hole->previous->size : 0;
  };
  for (auto [address, hole] : pool.holes) {
    int64_t have = free_before(hole);
    if (have >= size) {  // best fit met an oversize block first
      return hole->previous;
    }
    int64_t cost = 0;
    for (const Charge* at = hole; have < size && (at->free || at->unmapped); at = at->next) {
      cost += at->unmapped ? needed_in(at, have) : 0;
      have += at->size;
    }
    if (have < size) {
      continue;
    }
    if (cost > allowed() - reserved_) {
      return nullptr;
    }
    for (;;) {
      pool.holes.erase(hole->address);
      Charge* mapped = pool.blocks.take(hole, needed_in(hole, free_before(hole)));
      if (mapped != hole) {
        pool.holes.emplace(hole->address, hole);
      }
      mapped->unmapped = false;
      reserve(pool, mapped->size);
      note("segment_map", mapped->address, mapped->size, pool.place);
      mapped = pool.blocks.give_back(mapped);
      if (mapped->size >= size) {
        return mapped;
      }
      hole = mapped->next;
    }
  }
  if (size > capacity_) {
    return nullptr;
  }
  const int64_t range = round_up(capacity_ + capacity_ / 8, granule(pool.small));
  Charge* hole =
      pool.blocks.add_segment(std::exchange(next_address_, next_address_ + range), range);
  hole->segment->pool = &pool;
  hole->segment->granule = granule(pool.small);
  pool.blocks.take(hole, range)->unmapped = true;
  pool.holes.emplace(hole->address, hole);
  return expand(pool, size);
}

// Unmaps the whole granules inside a free block.
void Ledger::shrink(Charge* block) {
  Pool& pool = *block->segment->pool;
  const int64_t offset = block->address - block->segment->address;
  const int64_t start = round_up(offset, block->segment->granule);
  const int64_t end = round_down(offset + block->size, block->segment->granule);
  if (start >= end) {
    return;
  }
  Charge* before = start > offset ? pool.blocks.take(block, start - offset) : nullptr;
  Charge* hole = pool.blocks.take(block, end - start);
  hole->unmapped = true;
  pool.holes.emplace(hole->address, hole);
  if (before != nullptr) {
    pool.blocks.give_back(before);
  }
  reserve(pool, -hole->size);
  note("segment_unmap", hole->address, hole->size, pool.place);
}

// Above the threshold, gives up the large segments that have been idle longest.
void Ledger::collect_garbage() {
  if (config_.garbage_collection_threshold == 0 || fraction == 1) {
    return;
  }
  std::vector<Charge*> idle;
  for (const Account& account : accounts_) {
    for (Charge* block : account.large.blocks.free_blocks()) {
      if (block->is_whole_segment() && !is_expandable(block) && account.large.place.pool == 0) {
        idle.push_back(block);
      }
    }
  }
  std::ranges::sort(idle, {}, [](const Charge* block) { return block->segment->last_use; });
  const double threshold = config_.garbage_collection_threshold * static_cast<double>(allowed());
  for (Charge* block : idle) {
    if (static_cast<double>(reserved_) > threshold) {
      remove_segment(block);
    }
  }
}

void Ledger::reserve(const Pool& pool, int64_t amount) {
  reserved_ += amount;
  publish_usage(pool.place.stream.device, amount);
  if (config_.caching) {
    statistics.reserved_bytes.change(pool.small, amount);
    ++(amount > 0 ? statistics.num_device_alloc : statistics.num_device_free);
  }
}

void Ledger::count_segment(const Charge& whole, int sign) {
  const Pool& pool = *whole.segment->pool;
  reserve(pool, sign * whole.size);
  if (config_.caching) {
    statistics.segment.change(pool.small, sign);
    statistics.oversize_segments.change(whole.segment->oversize ? sign : 0);
  }
}

void Ledger::append_to_history(const char* action, int64_t address, int64_t size, Place place) {
  using std::chrono::microseconds;
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  history.push_back({action, address, size, place,
                     std::chrono::duration_cast<microseconds>(now).count(), origin});
  while (history.size() > history_limit) {
    history.pop_front();
  }
}

Snapshot Ledger::snapshot(bool with_history) const {
  Snapshot snapshot;
  if (with_history) {
    snapshot.history = history;
  }
  for (const Account& account : accounts_) {
    for (const Pool* pool : {&account.small, &account.large}) {
      for (const List::Segment& segment : pool->blocks.segments()) {
        // Each mapped run of an expandable segment is shown as a segment.
        bool in_run = false;
        segment.for_each_block([&](const Charge& block) {
          if (!block.unmapped && !in_run) {
            snapshot.segments.push_back(
                {pool->place, pool->small, segment.granule != 0, segment.origin});
          }
          in_run = !block.unmapped;
          if (in_run) {
            snapshot.segments.back().blocks.push_back({block.address, block.size,
                                                       block.free ? 0 : block.requested,
                                                       block.allocated, !block.free, block.origin});
          }
        });
      }
    }
  }
  std::ranges::sort(snapshot.segments, {}, [](const auto& run) { return run.blocks[0].address; });
  return snapshot;
}

}  // namespace softnpu::device
