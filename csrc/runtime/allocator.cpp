#include "runtime/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "compat/releases.h"
#include "compat/storage.h"
#include "device/listener.h"
#include "kernels/scratch_source.h"
#include "runtime/context.h"
#include "runtime/out_of_memory.h"
#include "runtime/runtime.h"

namespace softnpu::runtime {
namespace {

constexpr c10::DeviceIndex kNoScratch = -1;
constinit thread_local c10::DeviceIndex scratch_device = kNoScratch;
constinit thread_local Placement* placement = nullptr;

c10::Allocator* plain_cpu_allocator = nullptr;

struct {
  std::atomic<int64_t> first = 0;  // 0: none fails, and none is counted
  std::atomic<int64_t> last = 0;
  std::atomic<int64_t> counted = 0;
} constinit failing;

bool must_fail() {
  if (failing.first.load(std::memory_order_relaxed) == 0) [[likely]] {
    return false;
  }
  const int64_t number = ++failing.counted;
  return failing.first <= number && number <= failing.last;
}

// An allocation that must fail asks for too much, and so takes the path of a real shortage.
size_t asked_of_device(size_t nbytes) { return must_fail() ? size_t{1} << 60 : nbytes; }

c10::Device npu(int index) { return {c10::kPrivateUse1, static_cast<c10::DeviceIndex>(index)}; }

void tell_profiler(const device::Receipt& receipt) {
  if (c10::memoryProfilingEnabled()) [[unlikely]] {
    c10::reportMemoryUsageToProfiler(receipt.data, receipt.size, receipt.allocated,
                                     receipt.reserved, npu(receipt.device));
  }
}

void free_device_memory(void* data) {
  device::notify(&device::Listener::freeing, data);
  const device::Receipt receipt = unchecked_instance().memory.free(data);
  device::notify(&device::Listener::freed, receipt);
  tell_profiler(receipt);
}

void free_scratch(void* data) { unchecked_instance().memory.free(data); }

// The block is a graph's, whether or not the placement that offered it still lives.
void free_placed(void* data) {
  if (placement != nullptr) {
    placement->give_back(data);
  }
}

void free_nothing_of_graph(void* /*serial*/) {}

// A raw pointer does not say which of the two allocators it came from.
void free_scratch_or_plain(void* data) {
  if (placement != nullptr && placement->give_back(data)) {
    return;
  }
  if (unchecked_instance().memory.free(data).data == nullptr) {
    plain_cpu_allocator->raw_deallocate(data);
  }
}

// During a replay, the device's allocator hands out a graph's blocks too.
void free_device_or_placed(void* data) {
  if (placement == nullptr || !placement->give_back(data)) {
    free_device_memory(data);
  }
}

template <class Request>
auto or_out_of_memory(Request request) {
  try {
    return request(instance().memory);
  } catch (const device::OutOfMemory& error) {
    const device::Receipt& refused = error.refused;
    c10::reportOutOfMemoryToProfiler(refused.size, refused.allocated, refused.reserved,
                                     npu(refused.device));
    C10_THROW_ERROR(OutOfMemoryError, error.what());
  }
}

void* take_scratch(device::Place place, size_t nbytes) {
  return or_out_of_memory(
      [&](auto& memory) { return memory.allocate_scratch(place, asked_of_device(nbytes)); });
}

// It outlives no kernel, so it belongs to no stream or pool.
void* take_for_kernel(size_t nbytes) { return take_scratch({{current_device(), 0}}, nbytes); }

// A task asks for these too: on the threads of a CPU kernel, and to stage a transfer or a load.
c10::DataPtr host_memory(size_t nbytes) {
  try {
    return plain_cpu_allocator->allocate(nbytes != 0 && must_fail() ? SIZE_MAX : nbytes);
  } catch (const c10::Error& error) {
    C10_THROW_ERROR(OutOfMemoryError, error.what_without_backtrace());
  }
}

c10::DataPtr scratch_memory(c10::DeviceIndex device, size_t nbytes, c10::Device label) {
  if (void* offered = placement != nullptr ? placement->take(nbytes) : nullptr) {
    return {offered, offered, free_placed, label};
  }
  void* data = take_scratch(current_place(device), nbytes);
  return {data, data, free_scratch, label};
}

c10::DataPtr device_memory(const device::Receipt& receipt, size_t nbytes, bool adopted = false) {
  device::notify(&device::Listener::allocated, receipt, nbytes, adopted);
  tell_profiler(receipt);
  return {receipt.data, receipt.data, free_device_memory, npu(receipt.device)};
}

c10::CachingAllocator::Stat converted(const device::Stat& stat) {
  return {stat.current, stat.peak, stat.allocated, stat.freed};
}

c10::CachingAllocator::StatArray converted(const device::PoolStats& stats) {
  return {converted(stats.all), converted(stats.small_pool), converted(stats.large_pool)};
}

template <class Use>
auto with_ledger(c10::DeviceIndex device, Use use) {
  return instance().memory.with_ledger(checked_index(npu(device)), use);
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    return runtime::allocate(current_device(), nbytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_device_or_placed; }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }

  bool initialized() override { return is_initialized(); }

  void emptyCache(c10::MempoolId_t /*pool*/) override { instance().memory.empty_cache(); }

  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    record_stream(memory, stream);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    const auto ours = with_ledger(device, [](auto& ledger) { return ledger.statistics; });
    c10::CachingDeviceAllocator::DeviceStats theirs{
        .allocation = converted(ours.allocation),
        .segment = converted(ours.segment),
        .active = converted(ours.active),
        .inactive_split = converted(ours.inactive_split),
        .allocated_bytes = converted(ours.allocated_bytes),
        .reserved_bytes = converted(ours.reserved_bytes),
        .active_bytes = converted(ours.active_bytes),
        .inactive_split_bytes = converted(ours.inactive_split_bytes),
        .requested_bytes = converted(ours.requested_bytes),
        .num_alloc_retries = ours.num_alloc_retries,
        .num_ooms = ours.num_ooms,
        .oversize_allocations = converted(ours.oversize_allocations),
        .oversize_segments = converted(ours.oversize_segments),
        .num_sync_all_streams = ours.num_sync_all_streams,
        .num_device_alloc = ours.num_device_alloc,
        .num_device_free = ours.num_device_free,
        .max_split_size = ours.max_split_size,
    };
    SOFTNPU_SINCE_2_12(theirs.num_oom_rejections = ours.num_oom_rejections);
    return theirs;
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    with_ledger(device, [](auto& ledger) { ledger.statistics.reset_accumulated(); });
  }

  void resetPeakStats(c10::DeviceIndex device) override {
    with_ledger(device, [](auto& ledger) { ledger.statistics.reset_peaks(); });
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    return {instance().memory.free_bytes(checked_index(npu(device))), device::settings().memory};
  }
};

class ScratchAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    const c10::DeviceIndex device = scratch_device;
    if (device == kNoScratch || nbytes == 0) {
      return host_memory(nbytes);
    }
    return scratch_memory(device, nbytes, c10::kCPU);
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_scratch_or_plain; }

  void copy_data(void* to, const void* from, size_t nbytes) const override {
    default_copy_data(to, from, nbytes);
  }
};

const c10::AllocatorRegisterer<c10::kPrivateUse1> registered(device_allocator());

}  // namespace

c10::Allocator* device_allocator() {
  static c10::Allocator* const allocator = new DeviceAllocator;
  return allocator;
}

c10::DataPtr allocate(c10::DeviceIndex device, size_t nbytes) {
  if (nbytes == 0) {
    ensure_initialized();
    return {nullptr, npu(device)};
  }
  if (placement != nullptr) [[unlikely]] {
    return scratch_memory(device, nbytes, npu(device));
  }
  return device_memory(or_out_of_memory([&](auto& memory) {
                         return memory.allocate(current_place(device), asked_of_device(nbytes));
                       }),
                       nbytes);
}

void record_stream(const c10::DataPtr& memory, c10::Stream stream) {
  const device::StreamId id = checked_stream(stream);
  instance().memory.record_stream(memory.get(), id);
  device::notify(&device::Listener::stream_recorded, memory.get(), id);
}

void install_scratch_allocator() {
  plain_cpu_allocator = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new ScratchAllocator);
  kernels::set_scratch_source({take_for_kernel, free_scratch});
}

void throw_host_out_of_memory(std::string_view op) {
  C10_THROW_ERROR(
      OutOfMemoryError,
      c10::str("NPU out of memory. The host could not give ", op,
               " its working memory. The limit that SoftNPU met is the host's memory or "
               "the process's address space, not the device's capacity."));
}

void fail_allocations(int64_t first, int64_t last) {
  ensure_initialized();
  kernels::bypass_scratch_stacks(true);
  failing.counted = 0;
  failing.last = last;
  failing.first = first;
}

int64_t stop_failing_allocations() {
  failing.first = 0;
  kernels::bypass_scratch_stacks(false);
  return failing.counted;
}

ScratchScope::ScratchScope(c10::DeviceIndex device) {
  ensure_initialized();
  outer_ = std::exchange(scratch_device, device);
}

ScratchScope::~ScratchScope() { scratch_device = outer_; }

c10::DeviceIndex ScratchScope::device() { return scratch_device; }

Placement::Placement(std::span<const Offer> offers)
    : offers_(offers.first(std::min(offers.size(), kMostOffers))),
      outer_(std::exchange(placement, this)) {}

Placement::~Placement() { placement = outer_; }

void* Placement::take(size_t nbytes) {
  for (size_t index = 0; index < offers_.size(); ++index) {
    if (offers_[index].nbytes == nbytes && !taken_[index]) {
      taken_[index] = true;
      return offers_[index].data;
    }
  }
  return nullptr;
}

bool Placement::give_back(const void* data) {
  const auto offer = std::ranges::find(offers_, data, &Offer::data);
  if (offer != offers_.end()) {
    taken_[offer - offers_.begin()] = false;
  }
  return offer != offers_.end();
}

bool is_scratch(const c10::DataPtr& memory) {
  return memory.get_deleter() == free_scratch || memory.get_deleter() == free_placed;
}

bool is_own_block(const c10::DataPtr& memory) { return memory.get_deleter() == free_device_memory; }

c10::DataPtr block_of_graph(void* data, int64_t serial, c10::Device device) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return {data, reinterpret_cast<void*>(serial + 1), free_nothing_of_graph, device};
}

uintptr_t graph_block_id(const c10::DataPtr& memory) {
  return reinterpret_cast<uintptr_t>(memory.cast_context<void>(free_nothing_of_graph));
}

c10::DataPtr adopt_scratch(c10::DataPtr& scratch, c10::DeviceIndex device, size_t nbytes) {
  TORCH_INTERNAL_ASSERT(is_scratch(scratch) && scratch.get_context() != nullptr);
  if (nbytes == 0) {
    scratch.clear();
    return {nullptr, npu(device)};
  }
  if (placement != nullptr) [[unlikely]] {
    compat::relabel(scratch, npu(device));
    return std::exchange(scratch, {});
  }
  const device::Receipt receipt = or_out_of_memory([&](auto& memory) {
    return memory.adopt(scratch.get(), current_place(device), asked_of_device(nbytes));
  });
  scratch.release_context();
  scratch.clear();
  return device_memory(receipt, nbytes, /*adopted=*/true);
}

}  // namespace softnpu::runtime
