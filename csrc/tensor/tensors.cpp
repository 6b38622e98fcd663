#include "tensor/tensors.h"

#include <ATen/ExpandUtils.h>
#include <c10/util/accumulate.h>
#include <c10/util/strides.h>

#include "compat/storage.h"
#include "compat/tensor.h"
#include "kernels/copy/copy.h"
#include "layout/plan.h"
#include "runtime/allocator.h"
#include "runtime/context.h"
#include "runtime/errors.h"

namespace softnpu::tensor {
namespace {

// A copy of device memory is scratch, and so is held to the host's limits.
at::Tensor copy_with_strides(const at::Tensor& tensor, c10::IntArrayRef strides) {
  std::optional<runtime::ScratchScope> scratch;
  if (tensor.is_privateuseone()) {
    scratch.emplace(tensor.device().index());
  }
  at::Tensor copy = compat::empty_cpu(tensor.sizes(), strides, tensor.scalar_type());
  copy_elements(copy, tensor);
  compat::copy_flags(copy, tensor);
  return copy;
}

}  // namespace

bool is_copied_by_card(const at::TensorBase& view) {
  const layout::Format base = layout::base_of(format_of(view));
  return is_tiled(view) && ((base == layout::Format::kNCHW && view.dim() >= 5) ||
                            (base == layout::Format::kNCDHW && view.dim() != 5));
}

layout::Buffer buffer_of(const at::TensorBase& tensor) {
  const Descriptor* descriptor = descriptor_of(storage_of(tensor));
  if (descriptor == nullptr || descriptor->item_size == 0) {
    return {layout::Format::kND, tensor.sizes(), static_cast<int64_t>(tensor.itemsize())};
  }
  return descriptor->buffer();
}

layout::View view_of(const at::TensorBase& tensor) {
  return {tensor.sizes(), tensor.strides(), tensor.storage_offset(),
          static_cast<int64_t>(tensor.itemsize())};
}

void check_in_storage(std::string_view caller, const at::TensorBase& tensor) {
  if (tensor.numel() == 0 || compat::is_zero_tensor(tensor)) {
    return;
  }
  const size_t needed = tensor.is_contiguous()
                            ? (tensor.storage_offset() + tensor.numel()) * tensor.itemsize()
                            : compat::strided_nbytes(tensor.sizes(), tensor.strides(),
                                                     tensor.itemsize(), tensor.storage_offset());
  // A ZeroTensor's storage has a size and no memory, and set_() can give it to any tensor.
  const c10::Storage& storage = storage_of(tensor);
  const size_t held = compat::unchecked_address(storage) ? logical_nbytes(storage) : 0;
  TORCH_CHECK(needed <= held, caller, ": sizes ", tensor.sizes(), ", strides ", tensor.strides(),
              " and storage offset ", tensor.storage_offset(), " need ", needed,
              " bytes, and are out of bounds for storage of size ", held,
              runtime::error_suffix(runtime::ErrorCode::kValue));
}

at::Tensor tensor_over(c10::Storage storage, caffe2::TypeMeta dtype) {
  const c10::DispatchKey key =
      storage.device().is_cpu() ? c10::DispatchKey::CPU : c10::DispatchKey::PrivateUse1;
  return compat::make_tensor(std::move(storage), c10::DispatchKeySet(key), dtype);
}

at::Tensor tensor_like(const at::TensorBase& model, c10::Storage storage) {
  at::Tensor tensor = tensor_over(std::move(storage), model.dtype());
  compat::set_geometry(tensor, model.sizes(), model.strides(), model.storage_offset());
  compat::copy_flags(tensor, model);
  return tensor;
}

at::Tensor empty_on(c10::DeviceIndex device, c10::IntArrayRef sizes, caffe2::TypeMeta dtype) {
  return empty_on(device, sizes, dtype, layout::by_rank(sizes.size()));
}

at::Tensor empty_on(c10::DeviceIndex device, c10::IntArrayRef sizes, caffe2::TypeMeta dtype,
                    layout::Format format) {
  Descriptor descriptor = described_by_rank(sizes, dtype.itemsize());
  descriptor.format = format;
  at::Tensor tensor = tensor_over(allocate_storage(device, std::move(descriptor)), dtype);
  compat::set_row_major(tensor, sizes);
  if (layout::is_tiled(format)) {
    kernels::copy(layout::plan_padding(buffer_of(tensor)),
                  static_cast<std::byte*>(storage_of(tensor).mutable_data()), nullptr,
                  runtime::cores());
  }
  return tensor;
}

at::Tensor physical_bytes(const c10::Storage& storage) {
  const auto nbytes = static_cast<int64_t>(storage.nbytes());
  at::Tensor bytes = tensor_over({c10::Storage::use_byte_size_t(), storage.nbytes(),
                                  compat::borrow(storage, storage.device())},
                                 caffe2::TypeMeta::Make<uint8_t>());
  compat::set_row_major(bytes, nbytes);
  return bytes;
}

void resize(const at::TensorBase& tensor, c10::IntArrayRef sizes,
            c10::OptionalIntArrayRef strides) {
  compat::check_sizes(sizes);
  const int64_t offset = tensor.storage_offset();
  const size_t nbytes = strides ? compat::strided_nbytes(sizes, *strides, tensor.itemsize(), offset)
                                : compat::row_major_nbytes(sizes, tensor.itemsize(), offset);
  c10::Storage storage = untiled(storage_of(tensor));
  if (nbytes > storage.nbytes() && c10::multiply_integers(sizes) > 0) {
    const layout::Format label = format_of(storage);
    resize_storage(storage, nbytes);
    if (Descriptor* descriptor = descriptor_of(storage); descriptor && offset == 0) {
      *descriptor = {label, c10::DimVector(sizes), static_cast<int64_t>(tensor.itemsize())};
    } else if (descriptor) {
      *descriptor = described_as_flat(nbytes, tensor.itemsize());
    }
  }
  if (!storage.is_alias_of(storage_of(tensor))) {
    compat::set_storage(tensor, std::move(storage));
  }
  if (strides) {
    compat::set_geometry(tensor, sizes, *strides);
  } else if (tensor.sizes() != sizes) {
    compat::set_row_major(tensor, sizes);
  }
}

c10::Storage converted(const c10::Storage& storage, Descriptor descriptor) {
  Descriptor source = descriptor;
  source.format = format_of(storage);
  source.c0 = layout::is_tiled(source.format) ? descriptor_of(storage)->c0 : 0;
  const layout::CopyPlan plan = layout::plan_cast(descriptor.buffer(), source.buffer());
  c10::Storage result = allocate_storage(storage.device().index(), std::move(descriptor));
  kernels::copy(plan, static_cast<std::byte*>(result.mutable_data()),
                static_cast<const std::byte*>(storage.data()), runtime::cores());
  return result;
}

c10::Storage untiled(const c10::Storage& storage) {
  if (!layout::is_tiled(format_of(storage))) {
    return storage;
  }
  Descriptor base = *descriptor_of(storage);
  base.format = layout::fit(layout::base_of(base.format), base.base_sizes);
  base.c0 = 0;
  return converted(storage, std::move(base));
}

void copy_elements(const at::TensorBase& to, const at::TensorBase& from) {
  if (to.numel() == 0) {
    return;
  }
  check_in_storage("copy_", to);
  check_in_storage("copy_", from);
  kernels::copy(layout::plan_copy(buffer_of(to), view_of(to), buffer_of(from), view_of(from)),
                static_cast<std::byte*>(storage_of(to).mutable_data()),
                static_cast<const std::byte*>(storage_of(from).data()), runtime::cores());
}

at::Tensor plain(const at::Tensor& tensor) {
  if (!is_tiled(tensor)) {
    return tensor;
  }
  return copy_with_strides(tensor, at::infer_dense_strides(tensor.sizes(), tensor.strides()));
}

at::Tensor row_major(const at::Tensor& tensor) {
  if (tensor.is_contiguous() && !is_tiled(tensor)) {
    return tensor;
  }
  return copy_with_strides(tensor, c10::contiguous_strides(tensor.sizes()));
}

}  // namespace softnpu::tensor
