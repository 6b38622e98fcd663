#include "tensor/sharing.h"

#include <algorithm>
#include <map>

#include "base/fork_safe_mutex.h"
#include "compat/storage.h"
#include "device/memory/shared_pages.h"
#include "runtime/allocator.h"
#include "runtime/context.h"
#include "runtime/errors.h"
#include "tensor/storage.h"

namespace softnpu::tensor {
namespace {

using device::SharedFile;
using Key = std::pair<std::string, int64_t>;

// The context of a lent storage's DataPtr.
struct Lent {
  c10::DataPtr memory;
  std::span<std::byte> bytes;
  std::vector<int64_t> slots;

  void forget_returned() {
    std::erase_if(slots, [](int64_t slot) { return SharedFile::own()->read(slot) != 0; });
  }
};

// That of a borrowed one.
struct Borrowed {
  std::shared_ptr<SharedFile> file;
  std::shared_ptr<std::byte> bytes;
  int64_t slot;
};

struct Loans {
  ForkSafeMutex mutex;
  std::vector<std::unique_ptr<Lent>> dead;
  std::map<Key, c10::weak_intrusive_ptr<c10::StorageImpl>> storages;
  size_t prune_at = 64;

  void remember(const Key& key, const c10::Storage& storage) {
    storages.insert_or_assign(key, storage.getWeakStorageImpl());
    if (storages.size() >= prune_at) {
      std::erase_if(storages, [](const auto& entry) { return entry.second.expired(); });
      prune_at = 2 * storages.size() + 64;
    }
  }
};

Loans& loans = *new Loans;

// A forked child has copies of its parent's storages, and must leave their loans alone.
void bury(void* context) {
  if (runtime::is_initialized()) {
    std::unique_lock lock(loans.mutex);
    loans.dead.emplace_back(static_cast<Lent*>(context));
    lock.unlock();
    collect_loans();
  }
}

void give_back(void* context) {
  const std::unique_ptr<Borrowed> borrowed(static_cast<Borrowed*>(context));
  if (runtime::is_initialized()) {
    borrowed->file->write(borrowed->slot, 1);
  }
}

}  // namespace

Loan lend(const c10::Storage& storage) {
  collect_loans();
  const std::lock_guard lock(loans.mutex);
  c10::DataPtr& memory = storage.mutable_data_ptr();
  if (memory.get_deleter() != bury) {
    TORCH_CHECK(runtime::is_own_block(memory),
                "Cannot send an NPU tensor whose memory came from another process or from DLPack. "
                "Send a clone of it.",
                runtime::error_suffix(runtime::ErrorCode::kUnsupported));
    const std::span bytes(static_cast<std::byte*>(memory.get()), storage.nbytes());
    device::share_pages(bytes);
    auto* lent = new Lent{{}, bytes};
    lent->memory = storage.set_data_ptr({bytes.data(), lent, bury, storage.device()});
  }
  Lent& lent = *static_cast<Lent*>(memory.get_context());
  lent.forget_returned();
  Loan loan{SharedFile::own()->handle(), reinterpret_cast<int64_t>(lent.bytes.data()),
            std::ssize(lent.bytes), lent.slots.emplace_back(SharedFile::new_slot())};
  loans.remember({loan.handle, loan.address}, storage);
  return loan;
}

c10::Storage take_loan(const Loan& loan, c10::DeviceIndex device) {
  const c10::Device place(c10::kPrivateUse1, runtime::checked_index({c10::kPrivateUse1, device}));
  const std::shared_ptr<SharedFile> file = SharedFile::open(loan.handle);
  const Key key(loan.handle, loan.address);
  c10::intrusive_ptr<c10::StorageImpl> known;  // dropping it may bury, so it outlives the lock
  const std::lock_guard lock(loans.mutex);
  if (const auto found = loans.storages.find(key); found != loans.storages.end()) {
    known = found->second.lock();
  }
  if (known && known->device() == place) {
    const c10::DataPtr& memory = known->data_ptr();
    const auto* borrowed = memory.cast_context<Borrowed>(give_back);
    if (borrowed != nullptr || reinterpret_cast<int64_t>(memory.get()) == loan.address) {
      if (borrowed == nullptr || borrowed->slot != loan.slot) {
        file->write(loan.slot, 1);  // that storage already holds the memory
      }
      return {known};
    }
  }
  file->read(loan.slot);  // a bad slot must throw now, and not in the deleter
  auto* borrowed = new Borrowed{file, file->map(loan.address, loan.nbytes), loan.slot};
  c10::Storage storage =
      make_storage({borrowed->bytes.get(), borrowed, give_back, place}, loan.nbytes, {});
  compat::forbid_resizing(storage);
  loans.remember(key, storage);
  return storage;
}

void collect_loans() {
  std::vector<std::unique_ptr<Lent>> returned;  // freeing may need the interpreter: not in the lock
  const std::lock_guard lock(loans.mutex);
  for (std::unique_ptr<Lent>& lent : loans.dead) {
    lent->forget_returned();
    if (lent->slots.empty()) {
      device::unshare_pages(lent->bytes);
      returned.push_back(std::move(lent));
    }
  }
  std::erase(loans.dead, nullptr);
}

}  // namespace softnpu::tensor
