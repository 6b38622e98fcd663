#include "launch/non_strided_launch.h"

#include "card/names.h"
#include "compat/dispatch.h"
#include "launch/host_operands.h"
#include "launch/launch.h"
#include "launch/operand_info.h"
#include "launch/widen.h"
#include "runtime/allocator.h"
#include "runtime/context.h"
#include "runtime/generator.h"
#include "runtime/out_of_memory.h"
#include "runtime/runtime.h"
#include "runtime/stream_hook.h"
#include "tensor/non_strided.h"

namespace softnpu::launch {
namespace {

using c10::DispatchKey;

// Composite kernels that know only the devices that PyTorch ships with.
constexpr std::string_view kCopiesThatNeedTheCpu = "aten::_to_copy aten::copy_";

// Kernels that serve any device, and get the npu tensors themselves. They read only metadata, which
// stays on the host, or do their work with dense operators that have kernels of ours.
constexpr std::string_view kForAnyDevice =
    "_nnz sparse_dim dense_dim is_coalesced _coalesced_ _indices _values is_pinned "
    "_nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets "
    "set_.source_Storage_storage_offset native_dropout linear linear_backward";

// An operator with a device argument takes its operands from anywhere.
c10::Device named_device(const Operator& op, const c10::IValue* arguments) {
  const c10::IValue& named = arguments[*op.device_position];
  c10::Device device(c10::kPrivateUse1);
  if (named.isDevice()) {
    device = named.toDevice();
  } else if (!op.operands.empty()) {
    for_each_tensor(arguments[op.operands[0].position],
                    [&](const at::Tensor& tensor) { device = tensor.device(); });
  }
  return device.is_privateuseone() ? c10::Device(device.type(), runtime::checked_index(device))
                                   : device;
}

void relabel_operands(const Operator& op, c10::IValue* arguments, HostOperands& operands) {
  // This kernel saves what its backward needs only if it sees that a gradient is wanted.
  const bool asks_for_grad = op.overload == "_sparse_mm_reduce_impl";
  for (const Operator::Operand& operand : op.operands) {
    replace_tensors(arguments[operand.position], [&](const at::Tensor& tensor) {
      if (!tensor.is_privateuseone()) {
        return tensor;
      }
      const at::Tensor host = operands.add(tensor, operand.written, Tiles::kRemoved);
      return asks_for_grad && tensor.requires_grad() ? host.set_requires_grad(true) : host;
    });
  }
}

}  // namespace

bool goes_to_non_strided_launch(const c10::OperatorHandle& handle, DispatchKey kind) {
  const c10::OperatorName& name = handle.operator_name();
  return name.name.starts_with("aten::") &&
         (handle.hasKernelForDispatchKey(kind) ||
          (name.overload_name.empty() && card::lists(kCopiesThatNeedTheCpu, name.name)));
}

void launch_non_strided(const Operator& op, DispatchKey kind, Stack& stack) {
  runtime::ensure_initialized();
  if (card::lists(kForAnyDevice, op.overload)) {
    op.handle.callBoxedForDispatchKey(kind, stack);
    return;
  }
  c10::IValue* arguments = op.arguments(stack);
  const OperandInfo info = op.device_position ? OperandInfo() : inspect_operands(op, arguments);
  const c10::Device target = op.device_position ? named_device(op, arguments)
                                                : c10::Device(c10::kPrivateUse1, info.device);
  const c10::DeviceIndex device =
      target.is_privateuseone() ? target.index() : runtime::current_device();
  if (runtime::StreamHook* hook = runtime::stream_hook) {
    hook->before_direct_work(runtime::current_place(device).stream,
                             op.name + " of a sparse, nested or quantized tensor");
  }
  if (op.waits_for_device) {
    runtime::synchronize_for_host(device);
  }

  const compat::ExcludedKeys below_autograd(kKeysAboveKernels);
  // What a copy allocates may end up in a CPU tensor, which must not hold the device's pages.
  std::optional<runtime::ScratchScope> scratch;
  if (target.is_privateuseone() && !op.moves_bytes) {
    scratch.emplace(device);
  }
  HostOperands operands;
  relabel_operands(op, arguments, operands);
  if (op.device_position && target.is_privateuseone()) {
    arguments[*op.device_position] = c10::Device(c10::kCPU);
  }
  if (op.generator_position) {
    c10::IValue& generator = arguments[*op.generator_position];
    generator =
        runtime::host_generator(runtime::next_draw(generator.toOptional<at::Generator>(), device));
  }
  // The destination of a copy may be on the host, and is then returned as it is.
  const at::Tensor first = op.moves_bytes ? arguments[0].toTensor() : at::Tensor();

  const size_t first_result = stack.size() - op.argument_count;
  runtime::translating_bad_alloc(op.name, [&] {
    run_widening(op, info, stack,
                 [&] { op.handle.redispatchBoxed(c10::DispatchKeySet(kind), &stack); });
  });

  operands.write_back();
  for (size_t position = first_result; position < stack.size() && target.is_privateuseone();
       ++position) {
    replace_tensors(stack[position], [&](const at::Tensor& result) {
      at::Tensor original = operands.original_of(result, /*views=*/false);
      if (original.defined() || result.is_same(first)) {
        return original.defined() ? original : result;
      }
      return operands.brought_to(device, result);
    });
  }
}

}  // namespace softnpu::launch
