// Non-strided tensors: sparse, nested and quantized ones. Their bytes lie in dense tensors, their
// parts, and all the rest is metadata on the host. So one changes device by changing its parts.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace softnpu::tensor {

using ReplacePart = c10::function_ref<at::Tensor(const at::Tensor& part)>;

inline bool is_non_strided(const at::TensorBase& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kKinds({DispatchKey::Sparse, DispatchKey::SparseCsr,
                                        DispatchKey::NestedTensor, DispatchKey::Quantized});
  return tensor.key_set().has_any(kKinds);
}

// A tensor like `model` whose parts are replaced, on the device of the replacements.
at::Tensor with_parts(const at::Tensor& model, ReplacePart replace);

// Makes `target` what `source` is, sharing its parts. They are of one kind and on one device.
void assign_non_strided(const at::Tensor& target, const at::Tensor& source);

}  // namespace softnpu::tensor
