#include "device/memory/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>

#include "base/rounding.h"
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#endif

namespace softnpu::device {
namespace {

constexpr int64_t kChunkSize = 2 * kMiB;
constexpr int64_t kLargestSmall = kMiB;
// Keeps sizes that are powers of two out of each other's cache sets, and gives the sanitizer a gap.
constexpr int64_t kGap = 32;
// The cache may exceed the most that was ever in use by that much again, plus this.
constexpr int64_t kSpareCache = 256 * kMiB;
constexpr int64_t kMostCredit = 64 * kMiB;

// The address of `size` new bytes that start on a chunk, or 0.
int64_t map_aligned(int64_t size) {
  if (size > address_room().bytes) {
    return 0;
  }
  void* mapped = mmap(nullptr, size + kChunkSize, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) {
    return 0;
  }
  const auto start = reinterpret_cast<int64_t>(mapped);
  const int64_t aligned = round_up(start, kChunkSize);
  if (aligned != start) {
    munmap(mapped, aligned - start);
  }
  munmap(pointer(aligned + size), start + kChunkSize - aligned);
  madvise(pointer(aligned), size, MADV_HUGEPAGE);
  return aligned;
}

}  // namespace

Pages::Pages(std::function<HostRoom()> physical) : physical_(std::move(physical)), buckets_(1024) {}

Pages::~Pages() {
  for_each_list([](List& list) {
    for (const List::Segment& segment : list.segments()) {
      ASAN_UNPOISON_MEMORY_REGION(pointer(segment.address), segment.size);
      munmap(pointer(segment.address), segment.size);
    }
  });
}

Pages::Span* Pages::take(Heap& heap, int64_t nbytes) {
  const int64_t size = round_up(nbytes + kGap, kAlignment);
  List& list = size <= kLargestSmall ? heap.small : heap.large;
  Span* span = list.best_fit(size);
  span = span == nullptr ? map_segment(list, size) : span;
  if (span == nullptr) {
    return nullptr;
  }
  span->segment->heap = &heap;
  span = list.take(span, size);
  if (!warm_up(*span)) {
    list.give_back(span);
    release_cache();
    return nullptr;
  }
  taken_ += size;
  peak_taken_ = std::max(peak_taken_, taken_);
  span->owner = nullptr;
  index(span);
  ASAN_UNPOISON_MEMORY_REGION(data(span), nbytes);
  return span;
}

void Pages::give_back(Span* span) {
  if (!span->segment->heap->keeps_addresses) {
    ASAN_POISON_MEMORY_REGION(data(span), span->size);
  }
  SpanData** link = &buckets_[bucket(span->address)];
  while (*link != span) {
    link = &(*link)->next_in_bucket;
  }
  *link = span->next_in_bucket;
  --spans_;
  taken_ -= span->size;
  span->segment->list->give_back(span);
}

Pages::Span* Pages::find(const void* data) const {
  const auto address = reinterpret_cast<int64_t>(data);
  auto* span = static_cast<Span*>(buckets_[bucket(address)]);
  while (span != nullptr && span->address != address) {
    span = static_cast<Span*>(span->next_in_bucket);
  }
  return span;
}

void Pages::release_cache() {
  cool_free_spans();
  const auto unmap_free_segments = [](List& list) {
    for (auto at = list.segments().begin(); at != list.segments().end();) {
      Span* first = at++->edge.next;
      if (first->free && first->is_whole_segment()) {
        munmap(data(first), first->size);
        list.remove_segment(first);
      }
    }
  };
  for (Heap& heap : heaps_) {
    if (heap.closed || !heap.keeps_addresses) {
      unmap_free_segments(heap.small);
      unmap_free_segments(heap.large);
    }
  }
  heaps_.remove_if([](const Heap& heap) {
    return heap.closed && heap.small.segments().empty() && heap.large.segments().empty();
  });
  peak_taken_ = taken_;
}

HostRoom Pages::room() {
  HostRoom physical = physical_();
  const HostRoom addresses = address_room();
  physical.bytes -= untouched_bytes();
  HostRoom least = addresses.bytes < physical.bytes ? addresses : physical;
  least.bytes = std::max<int64_t>(std::min(least.bytes, kTiB * kKiB) + warm_ - taken_, 0);
  return least;
}

// Addresses cost nothing until they are touched, and one wide segment lets freed neighbours merge
// and serve sizes that keep changing. Where addresses are limited, it takes only what it needs.
Pages::Span* Pages::map_segment(List& list, int64_t size) {
  const int64_t needed = round_up(size, kChunkSize);
  int64_t length = needed;
  if (address_room().limit.empty()) {
    length = size <= kLargestSmall ? 32 * kMiB : std::max({kGiB, 4 * needed, warm_});
  }
  int64_t address = map_aligned(length);
  if (address == 0) {
    release_cache();
    length = needed;
    address = map_aligned(length);
  }
  if (address == 0) {
    return nullptr;
  }
  Span* span = list.add_segment(address, length);
  span->segment->list = &list;
  span->segment->chunks.resize(length / kChunkSize);
  return span;
}

bool Pages::warm_up(const Span& span) {
  List::Segment& segment = *span.segment;
  const int64_t offset = span.address - segment.address;
  const auto first = segment.chunks.begin() + offset / kChunkSize;
  const auto last = segment.chunks.begin() + (offset + span.size - 1) / kChunkSize + 1;
  const int64_t growth = std::count(first, last, Chunk::kCold) * kChunkSize;
  if (growth == 0) [[likely]] {
    return true;
  }
  if (warm_ + growth > 2 * std::max(peak_taken_, taken_ + span.size) + kSpareCache) {
    cool_free_spans();
  }
  if (growth > credit_) {
    // untouched_bytes() scans every page that is held, so a cheap lower bound is tried first.
    int64_t left = physical_().bytes - warm_;
    if (growth > left) {
      left = physical_().bytes - untouched_bytes();
    }
    if (growth > left) {
      cool_free_spans();
      left = physical_().bytes - untouched_bytes();
    }
    if (growth > left) {
      return false;
    }
    // Only part of the room is granted: a small tensor's bookkeeping takes more than its bytes.
    credit_ = growth + std::min((left - growth) / 4, kMostCredit);
  }
  credit_ -= growth;
  warm_ += growth;
  for (auto chunk = first; chunk != last; ++chunk) {
    if (*chunk == Chunk::kCold) {
      *chunk = Chunk::kPromised;
      const int64_t address = segment.address + (chunk - segment.chunks.begin()) * kChunkSize;
      ASAN_POISON_MEMORY_REGION(pointer(address), kChunkSize);
    }
  }
  return true;
}

void Pages::cool(const Span& span) {
  List::Segment& segment = *span.segment;
  const int64_t end = round_down(span.address + span.size, kChunkSize);
  for (int64_t address = round_up(span.address, kChunkSize); address < end; address += kChunkSize) {
    Chunk& chunk = segment.chunks[(address - segment.address) / kChunkSize];
    if (std::exchange(chunk, Chunk::kCold) != Chunk::kCold) {
      ASAN_UNPOISON_MEMORY_REGION(pointer(address), kChunkSize);
      madvise(pointer(address), kChunkSize, MADV_DONTNEED);
      warm_ -= kChunkSize;
    }
  }
}

void Pages::cool_free_spans() {
  for (const Heap& heap : heaps_) {
    if (heap.keeps_addresses && !heap.closed) {
      continue;
    }
    for (const List* list : {&heap.small, &heap.large}) {
      const auto& spans = list->free_blocks();
      std::for_each(spans.lower_bound(kChunkSize), spans.end(), [&](Span* span) { cool(*span); });
    }
  }
}

// The host counts these as available, though a tensor will need them as soon as it is written.
int64_t Pages::untouched_bytes() {
  const int64_t page_size = sysconf(_SC_PAGESIZE);
  std::array<unsigned char, kChunkSize / 4096> present{};
  int64_t untouched = 0;
  for_each_list([&](List& list) {
    for (List::Segment& segment : list.segments()) {
      int64_t address = segment.address;
      for (Chunk& chunk : segment.chunks) {
        if (chunk == Chunk::kPromised &&
            mincore(pointer(address), kChunkSize, present.data()) == 0) {
          const int64_t absent =
              std::count_if(present.begin(), present.begin() + kChunkSize / page_size,
                            [](unsigned char flags) { return (flags & 1) == 0; });
          untouched += absent * page_size;
          chunk = absent == 0 ? Chunk::kResident : Chunk::kPromised;
        }
        address += kChunkSize;
      }
    }
  });
  return untouched;
}

size_t Pages::bucket(int64_t address) const {
  constexpr uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;
  return (static_cast<uint64_t>(address) / kAlignment * kGoldenRatio >> 32) & (buckets_.size() - 1);
}

void Pages::index(Span* span) {
  const auto push = [this](SpanData* entry) {
    entry->next_in_bucket =
        std::exchange(buckets_[bucket(static_cast<Span*>(entry)->address)], entry);
  };
  if (++spans_ > buckets_.size()) [[unlikely]] {
    for (SpanData* chain : std::exchange(buckets_, std::vector<SpanData*>(4 * buckets_.size()))) {
      while (chain != nullptr) {
        push(std::exchange(chain, chain->next_in_bucket));
      }
    }
  }
  push(span);
}

}  // namespace softnpu::device
