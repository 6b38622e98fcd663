// What PyTorch keeps private of a storage.
#pragma once

#include <c10/core/Storage.h>

#include <string>

namespace softnpu::compat {

// The object that all aliases of a storage share, for as long as one lives. Null for no storage.
inline c10::StorageImpl* object_of(const c10::Storage& storage) {
  return storage.unsafeGetStorageImpl();
}

// The storage's memory under the name of `device`. It keeps the storage alive.
inline c10::DataPtr borrow(const c10::Storage& storage, c10::Device device) {
  void* memory = const_cast<void*>(storage.data());
  const auto release = [](void* owner) {
    c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(owner));
  };
  return {memory, c10::Storage(storage).unsafeReleaseStorageImpl(), release, device};
}

// A DataPtr's device is only a label: its deleter does not look at it.
inline void relabel(c10::DataPtr& memory, c10::Device device) { memory.unsafe_set_device(device); }

inline void forbid_resizing(const c10::Storage& storage) {
  object_of(storage)->set_resizable(false);
}

// Every later access to its bytes raises `message`.
inline void revoke(const c10::Storage& storage, const std::string& message) {
  object_of(storage)->release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

// Where its bytes lie. It neither raises for a revoked storage nor copies a copy-on-write one.
inline const void* unchecked_address(const c10::Storage& storage) {
  return object_of(storage)->_mutable_data_ptr_no_checks().get();
}

}  // namespace softnpu::compat
