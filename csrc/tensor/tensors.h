// Tensors over device storages: reading their layout, making them, and moving their elements.
#pragma once

#include <ATen/core/Tensor.h>

#include "compat/tensor.h"
#include "tensor/storage.h"

namespace softnpu::tensor {

using compat::storage_of;

inline layout::Format format_of(const at::TensorBase& tensor) {
  return format_of(storage_of(tensor));
}

inline bool is_tiled(const at::TensorBase& tensor) { return layout::is_tiled(format_of(tensor)); }

// Whether the card's as_strided, unlike its view(), gives a view of this rank only of a copy.
bool is_copied_by_card(const at::TensorBase& view);

// Both refer to the tensor's own arrays, and end with them.
layout::Buffer buffer_of(const at::TensorBase& tensor);
layout::View view_of(const at::TensorBase& tensor);

// Throws, naming `caller`, if the tensor reaches past its logical buffer.
void check_in_storage(std::string_view caller, const at::TensorBase& tensor);

// An npu or CPU tensor, as the storage's memory is labelled, with no elements yet.
at::Tensor tensor_over(c10::Storage storage, caffe2::TypeMeta dtype);

// A tensor with the dtype, geometry and flags of `model`.
at::Tensor tensor_like(const at::TensorBase& model, c10::Storage storage);

// A row-major npu tensor. Its format is by rank, or the one given, with zeroed padding.
at::Tensor empty_on(c10::DeviceIndex device, c10::IntArrayRef sizes, caffe2::TypeMeta dtype);
at::Tensor empty_on(c10::DeviceIndex device, c10::IntArrayRef sizes, caffe2::TypeMeta dtype,
                    layout::Format format);

// The storage's bytes as they lie, padding included: a plain uint8 tensor on the same device.
at::Tensor physical_bytes(const c10::Storage& storage);

// Gives an npu tensor other sizes, and row-major strides unless some are passed. A plain storage
// grows as needed; a tiled one is first replaced by its base format.
void resize(const at::TensorBase& tensor, c10::IntArrayRef sizes,
            c10::OptionalIntArrayRef strides = std::nullopt);

// A new storage with the whole logical buffer of `storage`, which has the sizes of `descriptor`.
c10::Storage converted(const c10::Storage& storage, Descriptor descriptor);

// `storage` if it is plain, and otherwise its logical buffer in a new one of the base format.
c10::Storage untiled(const c10::Storage& storage);

// Runs the layout engine between tensors of one size and dtype that do not overlap, each on the
// host or on a device, in any format. It moves bits: conjugate and negative flags play no part.
void copy_elements(const at::TensorBase& to, const at::TensorBase& from);

// `tensor` if it is plain, and otherwise a CPU copy of its elements, dense in the same order.
at::Tensor plain(const at::Tensor& tensor);

// For host kernels: `tensor` if it is plain and row-major, and otherwise a CPU copy that is.
at::Tensor row_major(const at::Tensor& tensor);

}  // namespace softnpu::tensor
