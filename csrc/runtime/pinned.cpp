#include "runtime/pinned.h"

#include <ATen/core/CachingHostAllocator.h>

#include <map>

#include "compat/backend.h"
#include "compat/releases.h"
#include "device/listener.h"
#include "runtime/context.h"
#include "runtime/runtime.h"

namespace softnpu::runtime {
namespace {

struct Ranges {
  ForkSafeMutex mutex;
  std::map<const void*, const void*> start_by_end;
};

Ranges& ranges = *new Ranges;

const void* end_of(const void* data, size_t size) { return static_cast<const char*>(data) + size; }

// A copy has ended by the time it returns, so no block waits for one.
struct NoEvent {};

struct Cache final : at::CachingHostAllocatorImpl<c10::Stream, NoEvent> {
  void allocate_host_memory(size_t size, void** data) override {
    *data = compat::alloc_cpu(size);
    const std::lock_guard lock(ranges.mutex);
    ranges.start_by_end[end_of(*data, size)] = *data;
  }

  void free_block(at::HostBlock<c10::Stream>* block) override {
    const std::lock_guard lock(ranges.mutex);
    ranges.start_by_end.erase(end_of(block->ptr_, block->size_));
    compat::free_cpu(block->ptr_);
  }

  void record_stream(std::optional<std::vector<NoEvent>>& /*events*/, c10::Stream) override {}

  bool query_event(NoEvent& /*event*/) override { return true; }

  bool pinned_use_background_threads() override { return false; }

  size_t pinned_max_round_threshold() const SOFTNPU_SINCE_2_13(override) {
    return instance().memory.config().pinned_max_round_threshold;
  }

  size_t pinned_max_cached_size() const SOFTNPU_SINCE_2_13(override) {
    return instance().memory.config().pinned_max_cached_size;
  }

  c10::Stream get_current_stream() const SOFTNPU_SINCE_2_11(override) {
    return to_stream(current_place(current_device()).stream);
  }

  bool stream_is_capturing(c10::Stream /*stream*/) const SOFTNPU_SINCE_2_11(override) {
    return false;
  }
};

void free_pinned(void* context);

// A forked child never enters the cache, whose locks another thread may have held at the fork.
struct PinnedAllocator final : at::CachingHostAllocatorInterface<Cache, free_pinned> {
  c10::DataPtr allocate(size_t nbytes) override {
    ensure_initialized();
    return CachingHostAllocatorInterface::allocate(nbytes);
  }

  void empty_cache() override {
    if (is_initialized()) {
      CachingHostAllocatorInterface::empty_cache();
    }
  }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }
};

PinnedAllocator& allocator = *new PinnedAllocator;

void free_pinned(void* context) {
  if (is_initialized()) {
    if (context != nullptr) {
      device::notify(&device::Listener::freeing,
                     static_cast<at::HostBlock<c10::Stream>*>(context)->ptr_);
    }
    allocator.free(context);
  }
}

const at::HostAllocatorRegistry<c10::kPrivateUse1> pinned_registration(&allocator);

}  // namespace

c10::Allocator* pinned_allocator() { return &allocator; }

std::span<const std::byte> pinned_block(const void* data) {
  const std::lock_guard lock(ranges.mutex);
  const auto range = ranges.start_by_end.upper_bound(data);
  if (range == ranges.start_by_end.end() || range->second > data) {
    return {};
  }
  return {static_cast<const std::byte*>(range->second),
          static_cast<const std::byte*>(range->first)};
}

}  // namespace softnpu::runtime
