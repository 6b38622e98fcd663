// The CPU allocator that takes the device's pages inside a ScratchScope.
#include <c10/core/CPUAllocator.h>

#include <utility>

#include "kernels/scratch_source.h"
#include "runtime/allocator_internal.h"

namespace softnpu::runtime {
namespace {

constexpr c10::DeviceIndex kNoScratch = -1;
constinit thread_local c10::DeviceIndex scratch_device = kNoScratch;

c10::Allocator* plain_cpu_allocator = nullptr;

void free_scratch(void* data) { unchecked_instance().memory.free(data); }

// The block is a graph's, whether or not the placement that offered it still lives.
void free_placed(void* data) {
  if (placement != nullptr) {
    placement->give_back(data);
  }
}

// A raw pointer does not say which of the two allocators it came from.
void free_scratch_or_plain(void* data) {
  if (placement != nullptr && placement->give_back(data)) {
    return;
  }
  if (unchecked_instance().memory.free(data).data == nullptr) {
    plain_cpu_allocator->raw_deallocate(data);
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

}  // namespace

c10::DataPtr scratch_memory(c10::DeviceIndex device, size_t nbytes, c10::Device label) {
  if (void* offered = placement != nullptr ? placement->take(nbytes) : nullptr) {
    return {offered, offered, free_placed, label};
  }
  void* data = take_scratch(current_place(device), nbytes);
  return {data, data, free_scratch, label};
}

void install_scratch_allocator() {
  plain_cpu_allocator = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new ScratchAllocator);
  kernels::set_scratch_source({take_for_kernel, free_scratch});
}

ScratchScope::ScratchScope(c10::DeviceIndex device) {
  ensure_initialized();
  outer_ = std::exchange(scratch_device, device);
}

ScratchScope::~ScratchScope() { scratch_device = outer_; }

c10::DeviceIndex ScratchScope::device() { return scratch_device; }

bool is_scratch(const c10::DataPtr& memory) {
  return memory.get_deleter() == free_scratch || memory.get_deleter() == free_placed;
}

}  // namespace softnpu::runtime
