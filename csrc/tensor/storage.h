// A device storage and the descriptor that says how its bytes are laid out.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/DimVector.h>

#include <typeinfo>

#include "compat/storage.h"
#include "layout/format.h"

namespace softnpu::tensor {

// Shared by all views of a storage. See Note [The logical buffer].
struct Descriptor {
  layout::Format format = layout::Format::kND;
  c10::DimVector base_sizes;
  int64_t item_size = 0;  // 0 until a tensor has described the storage
  int64_t c0 = 0;
  bool viewed_by_copy = false;  // see is_copied_by_card()

  layout::Buffer buffer() const { return {format, base_sizes, item_size, c0}; }
};

struct DescribedStorage final : c10::StorageImpl {
  using c10::StorageImpl::StorageImpl;
  Descriptor descriptor;
};

// Null for a storage made behind our back: storage.new(), DLPack, a fake tensor's. Those are plain.
inline Descriptor* descriptor_of(const c10::Storage& storage) {
  c10::StorageImpl* impl = compat::object_of(storage);
  if (impl == nullptr || typeid(*impl) != typeid(DescribedStorage)) {
    return nullptr;
  }
  return &static_cast<DescribedStorage*>(impl)->descriptor;
}

inline layout::Format format_of(const c10::Storage& storage) {
  const Descriptor* descriptor = descriptor_of(storage);
  return descriptor == nullptr ? layout::Format::kND : descriptor->format;
}

// The plain descriptor that a new tensor of these sizes gets.
inline Descriptor described_by_rank(c10::IntArrayRef sizes, size_t item_size) {
  return {layout::by_rank(sizes.size()), c10::DimVector(sizes), static_cast<int64_t>(item_size)};
}

// The same for a tensor that does not cover its storage row by row.
inline Descriptor described_as_flat(size_t nbytes, size_t item_size) {
  return described_by_rank({static_cast<int64_t>(nbytes / item_size)}, item_size);
}

// The bytes that views may address: padding is not among them.
size_t logical_nbytes(const c10::Storage& storage);

c10::Storage make_storage(c10::DataPtr memory, size_t nbytes, Descriptor descriptor);

// A storage of its own with the size and format of `model`. It cannot grow.
c10::Storage storage_like(const c10::Storage& model, c10::DataPtr memory);

// Allocates what the descriptor needs. Nothing is written, padding included.
c10::Storage allocate_storage(c10::DeviceIndex device, Descriptor descriptor);

// storage.resize_(): keeps the leading bytes. Refuses a tiled storage.
void resize_storage(const c10::Storage& storage, size_t nbytes);

}  // namespace softnpu::tensor
