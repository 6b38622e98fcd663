// The host pages that hold the device's bytes. Freed ones are kept warm: a page fault costs more
// than most kernels do.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "base/sizes.h"
#include "device/memory/block_list.h"
#include "device/memory/host_memory.h"

namespace softnpu::device {

// Not thread-safe.
class Pages {
 public:
  struct Heap;

 private:
  // Each is one huge page, if the system has them. A promised one has been handed out, but may not
  // have been touched yet.
  enum class Chunk : uint8_t { kCold, kPromised, kResident };

  struct SpanData {
    // These four are the caller's to use.
    void* owner = nullptr;
    int64_t serial = 0;
    int pins = 0;
    bool freed = false;
    SpanData* next_in_bucket = nullptr;
  };
  struct MappingData;
  using List = BlockList<SpanData, MappingData>;
  struct MappingData {
    const Heap* heap = nullptr;
    List* list = nullptr;
    std::vector<Chunk> chunks;
  };

 public:
  using Span = List::Block;

  // Addresses freed into a heap are reused only from that heap.
  struct Heap {
    List small;
    List large;
    bool keeps_addresses = false;  // freed pages stay mapped, since a replay writes there
    bool closed = false;           // it is dropped once it is empty
  };

  static constexpr int64_t kAlignment = 512;

  explicit Pages(std::function<HostRoom()> physical);
  ~Pages();

  Heap* add_heap() { return &heaps_.emplace_back(); }

  // Null if the host has no room, even with the cache released.
  Span* take(Heap& heap, int64_t nbytes);
  void give_back(Span* span);

  // The taken span that starts at `data`, or null.
  Span* find(const void* data) const;

  // Returns to the system every page that holds nothing.
  void release_cache();

  // How much more could be taken.
  HostRoom room();

  int64_t held_bytes() const { return warm_; }

  static void* data(const Span* span) { return pointer(span->address); }

 private:
  Span* map_segment(List& list, int64_t size);
  bool warm_up(const Span& span);
  void cool(const Span& span);
  void cool_free_spans();
  int64_t untouched_bytes();
  size_t bucket(int64_t address) const;
  void index(Span* span);

  template <class Visit>
  void for_each_list(Visit visit) {
    for (Heap& heap : heaps_) {
      visit(heap.small);
      visit(heap.large);
    }
  }

  std::function<HostRoom()> physical_;
  std::list<Heap> heaps_;
  std::vector<SpanData*> buckets_;  // a hash table of taken spans that never allocates a node
  size_t spans_ = 0;
  int64_t taken_ = 0;
  int64_t peak_taken_ = 0;
  int64_t warm_ = 0;
  int64_t credit_ = 0;  // what may be warmed before the host is asked again
};

}  // namespace softnpu::device
