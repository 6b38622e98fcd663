#include "tensor/non_strided.h"

#include <ATen/quantized/Quantizer.h>

#include "compat/non_strided.h"
#include "compat/tensor.h"
#include "tensor/tensors.h"

namespace softnpu::tensor {
namespace {

// Nested and quantized tensors address a storage in ways of their own, so their part is all of it.
at::Tensor whole_storage(const at::Tensor& tensor) {
  const c10::Storage& storage = storage_of(tensor);
  at::Tensor whole =
      tensor_over(storage, tensor.is_nested() ? tensor.dtype() : caffe2::TypeMeta::Make<uint8_t>());
  const auto count = static_cast<int64_t>(logical_nbytes(storage) / whole.itemsize());
  compat::set_row_major(whole, count);
  return whole;
}

at::Tensor coo_with(const at::Tensor& model, ReplacePart replace) {
  const auto [indices, values] = compat::coo_parts(model);
  return compat::make_coo(model, {replace(indices), replace(values)});
}

at::Tensor compressed_with(const at::Tensor& model, ReplacePart replace) {
  const auto [compressed, plain, values] = compat::compressed_parts(model);
  return compat::make_compressed(model, {replace(compressed), replace(plain), replace(values)});
}

at::Tensor nested_with(const at::Tensor& model, ReplacePart replace) {
  return compat::make_nested(model, replace(whole_storage(model)));
}

at::Tensor quantized_with(const at::Tensor& model, ReplacePart replace) {
  const at::Tensor bytes = replace(whole_storage(model));
  at::QuantizerPtr quantizer = compat::quantizer_of(model);
  if (const auto* by_channel = dynamic_cast<at::PerChannelAffineQuantizer*>(quantizer.get())) {
    quantizer = at::make_per_channel_affine_quantizer(replace(by_channel->scales()),
                                                      replace(by_channel->zero_points()),
                                                      by_channel->axis(), model.scalar_type());
  }
  return compat::make_quantized(model, bytes, std::move(quantizer));
}

}  // namespace

at::Tensor with_parts(const at::Tensor& model, ReplacePart replace) {
  const auto make = model.is_sparse()      ? coo_with
                    : model.is_nested()    ? nested_with
                    : model.is_quantized() ? quantized_with
                                           : compressed_with;
  at::Tensor tensor = make(model, replace);
  compat::copy_flags(tensor, model);
  return tensor;
}

void assign_non_strided(const at::Tensor& target, const at::Tensor& source) {
  if (source.is_sparse()) {
    compat::set_coo(target, source, compat::coo_parts(source));
  } else if (source.is_quantized()) {
    compat::set_quantizer(target, compat::quantizer_of(source));
    if (!target.is_alias_of(source) || target.sizes() != source.sizes() ||
        target.strides() != source.strides()) {
      compat::set_storage(target, storage_of(source));
      compat::set_geometry(target, source.sizes(), source.strides(), source.storage_offset());
    }
  } else if (!source.is_nested()) {  // which is written in place, and never changes shape
    compat::set_compressed(target, source, compat::compressed_parts(source));
  }
}

}  // namespace softnpu::tensor
