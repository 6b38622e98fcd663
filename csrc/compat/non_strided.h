// The members of sparse, nested and quantized tensors. Each kind keeps its bytes in dense tensors,
// its parts, and the rest as metadata on the host.
#pragma once

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/quantized/QTensorImpl.h>
#include <c10/core/DeviceGuard.h>

#include "compat/tensor.h"

namespace softnpu::compat {

// The tensor must be of that kind.
template <class Kind>
Kind& members_of(const at::Tensor& tensor) {
  return *static_cast<Kind*>(tensor.unsafeGetTensorImpl());
}

inline c10::DispatchKeySet keys_for(c10::DispatchKey kind, const at::Tensor& part) {
  return c10::DispatchKeySet(
      c10::toRuntimePerBackendFunctionalityKey(kind, part.key_set().highestBackendKey()));
}

struct CooParts {
  at::Tensor indices;
  at::Tensor values;
};

inline CooParts coo_parts(const at::Tensor& tensor) {
  const auto& from = members_of<at::SparseTensorImpl>(tensor);
  return {from.indices_, from.values_};
}

// The members are set directly, since a detached tensor refuses its setters.
inline void set_coo(const at::Tensor& target, const at::Tensor& model, CooParts parts) {
  auto& to = members_of<at::SparseTensorImpl>(target);
  const auto& from = members_of<at::SparseTensorImpl>(model);
  if (to.sizes() != from.sizes() || to.sparse_dim_ != from.sparse_dim_) {
    to.raw_resize_(from.sparse_dim_, from.dense_dim_, from.sizes());
  }
  to.indices_ = std::move(parts.indices);
  to.values_ = std::move(parts.values);
  to.coalesced_ = from.coalesced_;
}

inline at::Tensor make_coo(const at::Tensor& model, CooParts parts) {
  // The constructor takes the current device.
  const c10::DeviceGuard guard(parts.values.device());
  at::Tensor tensor = at::detail::make_tensor<at::SparseTensorImpl>(
      keys_for(c10::DispatchKey::Sparse, parts.values), model.dtype());
  set_coo(tensor, model, std::move(parts));
  return tensor;
}

// Of CSR, CSC, BSR and BSC alike.
struct CompressedParts {
  at::Tensor compressed_indices;
  at::Tensor plain_indices;
  at::Tensor values;
};

inline CompressedParts compressed_parts(const at::Tensor& tensor) {
  const auto& from = members_of<at::SparseCsrTensorImpl>(tensor);
  return {from.compressed_indices(), from.plain_indices(), from.values()};
}

inline void set_compressed(const at::Tensor& target, const at::Tensor& model,
                           const CompressedParts& parts) {
  auto& to = members_of<at::SparseCsrTensorImpl>(target);
  to.set_layout(model.layout());
  to.set_member_tensors(parts.compressed_indices, parts.plain_indices, parts.values, model.sizes());
}

inline at::Tensor make_compressed(const at::Tensor& model, const CompressedParts& parts) {
  at::Tensor tensor = at::detail::make_tensor<at::SparseCsrTensorImpl>(
      keys_for(c10::DispatchKey::SparseCsr, parts.values), parts.values.device(), model.layout(),
      model.dtype());
  set_compressed(tensor, model, parts);
  return tensor;
}

// `buffer` stands for the whole storage of `model`.
inline at::Tensor make_nested(const at::Tensor& model, const at::Tensor& buffer) {
  using at::native::NestedTensorImpl;
  const auto& from = members_of<NestedTensorImpl>(model);
  return at::detail::make_tensor<NestedTensorImpl>(
      buffer, from.get_nested_sizes(), from.get_nested_strides(), from.get_storage_offsets());
}

inline at::QuantizerPtr quantizer_of(const at::Tensor& tensor) {
  return members_of<at::QTensorImpl>(tensor).quantizer();
}

inline void set_quantizer(const at::Tensor& tensor, at::QuantizerPtr quantizer) {
  members_of<at::QTensorImpl>(tensor).set_quantizer_(std::move(quantizer));
}

// `bytes` stands for the whole storage of `model`.
inline at::Tensor make_quantized(const at::Tensor& model, const at::Tensor& bytes,
                                 at::QuantizerPtr quantizer) {
  at::Tensor tensor = at::detail::make_tensor<at::QTensorImpl>(
      c10::Storage(storage_of(bytes)), keys_for(c10::DispatchKey::Quantized, bytes), model.dtype(),
      std::move(quantizer));
  set_geometry(tensor, model.sizes(), model.strides(), model.storage_offset());
  return tensor;
}

}  // namespace softnpu::compat
