// One card's memory as its caching allocator would lay it out. It holds numbers and no bytes: it
// rounds, pools and runs out as the card does.
#pragma once

#include <list>
#include <set>

#include "device/memory/allocator_config.h"
#include "device/memory/block_list.h"
#include "device/memory/snapshot.h"
#include "device/memory/statistics.h"

namespace softnpu::device {

// Not thread-safe.
class Ledger {
 private:
  struct Pool;
  struct ChargeData {
    int64_t requested = 0;
    bool allocated = false;
    bool unmapped = false;  // a hole in an expandable segment
    bool oversize = false;  // when it was charged: the limit may change before it is freed
    Origin origin;
    std::vector<StreamId> other_streams;  // the caller's to use
  };
  struct SegmentData {
    Pool* pool = nullptr;
    int64_t granule = 0;  // the unit of mapping, if it is expandable
    int64_t last_use = 0;
    bool oversize = false;
    Origin origin;
  };
  using List = BlockList<ChargeData, SegmentData>;

 public:
  using Charge = List::Block;

 private:
  struct Pool {
    Place place;
    bool small = false;
    List blocks;
    std::map<int64_t, Charge*> holes;
  };

 public:
  struct Account {
    Pool small;
    Pool large;
    bool closed = false;  // its MemPool is gone, so it is dropped once it is empty
  };

  Ledger(int64_t capacity, int64_t padding, const AllocatorConfig& config);

  // Existing segments stay expandable or fixed, as they were made.
  void configure(const AllocatorConfig& config);

  Account* open_account(Place place);

  // Null if there is no room without emptying the cache.
  Charge* charge(Account& account, int64_t nbytes);
  bool has_cached_block(Account& account, int64_t nbytes) const;

  // Freeing has two steps, and other streams may hold the block between them.
  void request_free(Charge* charge);
  void complete_free(Charge* charge);

  // Gives up the free segments, except those of a live MemPool.
  void release_cache();
  void release_closed_accounts();

  // The segment that a request would need if nothing cached fitted it.
  int64_t segment_size_for(int64_t nbytes) const;
  int64_t capacity() const { return capacity_; }
  int64_t unreserved() const { return capacity_ - reserved_; }
  int64_t allowed() const {
    return static_cast<int64_t>(fraction * static_cast<double>(capacity_));
  }
  static Place place_of(const Charge* charge) { return charge->segment->pool->place; }

  void note(const char* action, int64_t address, int64_t size, Place place) {
    if (history_limit != 0) [[unlikely]] {
      append_to_history(action, address, size, place);
    }
  }
  Snapshot snapshot(bool with_history) const;

  double fraction = 1;
  Statistics statistics;
  Origin origin;  // of the call being served
  size_t history_limit = 0;
  std::deque<Action> history;

 private:
  int64_t block_size_for(int64_t nbytes) const;
  int64_t granule(bool small) const;
  Charge* cached_block(Pool& pool, int64_t size) const;
  Charge* add_segment(Pool& pool, int64_t size);
  void remove_segment(Charge* whole);
  Charge* expand(Pool& pool, int64_t size);
  void shrink(Charge* block);
  void release_cache(Account& account);
  void collect_garbage();
  void reserve(const Pool& pool, int64_t amount);
  void count_segment(const Charge& whole, int sign);
  void append_to_history(const char* action, int64_t address, int64_t size, Place place);

  int64_t capacity_;
  int64_t padding_;
  AllocatorConfig config_;
  std::list<Account> accounts_;
  int64_t reserved_ = 0;
  int64_t next_address_;
  int64_t frees_ = 0;
};

}  // namespace softnpu::device
