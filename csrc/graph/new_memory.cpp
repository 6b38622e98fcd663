#include "graph/new_memory.h"

#include <cstring>

#include "device/listener.h"
#include "runtime/runtime.h"
#include "tensor/tensors.h"

namespace softnpu::graph {
namespace {

device::Memory& device_memory() { return runtime::unchecked_instance().memory; }

const void* block_of(const at::Tensor& tensor) {
  return tensor.is_privateuseone() ? tensor::storage_of(tensor).data() : nullptr;
}

}  // namespace

NewMemory::NewMemory(std::shared_ptr<Pool> pool)
    : pool_(std::move(pool)), first_serial_(device_memory().next_serial()) {}

std::optional<int64_t> NewMemory::serial_of(const void* block) const {
  const auto found =
      pool_ != nullptr && block != nullptr ? device_memory().find(block) : std::nullopt;
  const bool is_new = found && found->pool == pool_->number() && found->serial >= first_serial_;
  return is_new ? std::optional(found->serial) : std::nullopt;
}

bool NewMemory::claim(const at::Tensor& tensor) {
  const std::optional<int64_t> serial = serial_of(block_of(tensor));
  if (!serial) {
    return false;
  }
  const bool floating = tensor.is_floating_point() || tensor.is_complex();
  const std::lock_guard lock(mutex_);
  claimed_[block_of(tensor)] = {*serial, tensor::storage_of(tensor).nbytes(),
                                tensor.device().index(),
                                floating && !tensor::is_tiled(tensor)};  // padding must stay zero
  return true;
}

bool NewMemory::is_claimed(const at::Tensor& tensor) const {
  const std::optional<int64_t> serial = serial_of(block_of(tensor));
  const std::lock_guard lock(mutex_);
  const auto found = claimed_.find(block_of(tensor));
  return found != claimed_.end() && found->second.serial == serial;
}

void NewMemory::note_use(const void* block) {
  const std::lock_guard lock(mutex_);
  used_.insert(block);
}

bool NewMemory::uses(const void* block) const {
  const std::lock_guard lock(mutex_);
  return used_.contains(block);
}

void NewMemory::poison() {
  for (const auto& [block, claimed] : claimed_) {
    if (serial_of(block) == claimed.serial) {
      void* data = const_cast<void*>(block);
      std::memset(data, claimed.floating ? 0xff : 0, claimed.nbytes);
      // Not integers: the checker's poison would be a wild index in the next capture's trial run.
      if (claimed.floating) {
        device::notify(&device::Listener::allocated, device::Receipt{data, claimed.device},
                       claimed.nbytes, /*adopted=*/false);
      }
    }
  }
}

}  // namespace softnpu::graph
