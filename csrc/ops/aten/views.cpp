// Views, and their inverses such as slice_scatter. They are PyTorch's own, and address the logical
// buffer whatever the format.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "compat/kernels.h"
#include "compat/tensor.h"
#include "ops/aten/factories.h"
#include "runtime/violation.h"
#include "tensor/convert_format.h"
#include "tensor/tensors.h"

namespace softnpu::ops {
namespace {

using layout::Format;

at::Tensor as_strided(const at::Tensor& self, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                      std::optional<int64_t> offset) {
  at::Tensor view = compat::as_strided_tensorimpl(self, sizes, strides, offset);
  if (tensor::is_tiled(self)) {
    // PyTorch has checked against the padded size.
    tensor::check_in_storage("as_strided", view);
    if (tensor::is_copied_by_card(view)) {
      tensor::descriptor_of(view.storage())->viewed_by_copy = true;
      runtime::violation("view-of-a-copy", {}, "a view of rank ", view.dim(), " of a tensor in ",
                         layout::name_of(tensor::format_of(view)));
    }
  }
  return view;
}

const at::Tensor& as_strided_(const at::Tensor& self, c10::IntArrayRef sizes,
                              c10::IntArrayRef strides, std::optional<int64_t> offset) {
  const at::Tensor view = as_strided(self, sizes, strides, offset);
  compat::set_geometry(self, view.sizes(), view.strides(), view.storage_offset());
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): as the schema has it
}

at::Tensor contiguous(const at::Tensor& self, c10::MemoryFormat format) {
  if (is_channels_last(format) && !self.is_contiguous_or_false(format)) {
    runtime::violation(
        "channels-last",
        {.op = "contiguous",
         .words = "NPU contiguous operator only supported contiguous memory format."},
        format);
  }
  return compat::contiguous(self, format);
}

// These copy the whole storage of their first argument, and would take its padding for elements.
void scatter_into_untiled(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue& self = *(stack->end() - std::ssize(op.schema().arguments()));
  TORCH_CHECK(self.toTensor().defined(), op.schema().name(), ": 'self' cannot be None");
  if (tensor::is_tiled(self.toTensor())) {
    self = tensor::in_base_format(self.toTensor());
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional, *stack);
}

// Lets `parameter.data = ...` cross between the host and the device, so that Module.npu() keeps
// its Parameter objects and optimizers still hold them.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::Dense) &&
           (tensor.key_set().has_backend(c10::BackendComponent::CPUBit) ||
            tensor.key_set().has_backend(c10::BackendComponent::PrivateUse1Bit));
  };
  return (is_dense(self) && is_dense(from)) || compat::can_take_data(self, from);
}

// PyTorch splits these above autograd, so they are needed at both levels.
void register_composites(torch::Library& m) {
  m.impl("contiguous", TORCH_FN(contiguous));
  m.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("as_strided", TORCH_FN(as_strided));
  m.impl("as_strided_", TORCH_FN(as_strided_));
  m.impl("view", TORCH_FN(compat::view));
  m.impl("_reshape_alias", TORCH_FN(compat::_reshape_alias));
  m.impl("unfold", TORCH_FN(compat::unfold));
  m.impl("view_as_real", TORCH_FN(compat::view_as_real));
  m.impl("view_as_complex", TORCH_FN(compat::view_as_complex));
  for (const char* name :
       {"copy", "slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&scatter_into_untiled>());
  }
  register_composites(m);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, m) { register_composites(m); }

}  // namespace softnpu::ops
