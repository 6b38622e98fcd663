#include "launch/launch.h"

#include "compat/dispatch.h"
#include "launch/aclop.h"
#include "launch/check_rules.h"
#include "launch/host_operands.h"
#include "launch/indexed_writes.h"
#include "launch/observer.h"
#include "launch/operator.h"
#include "launch/widen.h"
#include "runtime/allocator.h"
#include "runtime/context.h"
#include "runtime/generator.h"
#include "runtime/out_of_memory.h"
#include "runtime/profiler_events.h"
#include "tensor/relabel.h"
#include "tensor/tensors.h"

namespace softnpu::launch {
namespace {

void run_cpu_kernel(const Operator& op, const OperandInfo& info, Stack& stack) {
  if (op.kernel.on_host != nullptr && op.kernel.tiles == Tiles::kKept && info.any_tiled()) {
    for (const Operator::Operand& operand : op.operands) {
      replace_tensors(op.arguments(stack)[operand.position], tensor::plain);
    }
  }
  run_widening(op, info, stack, [&] {
    op.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  });
}

void relabel_arguments(const Operator& op, const OperandInfo& info, c10::IValue* arguments,
                       HostOperands& operands) {
  for (const Operator::Operand& operand : op.operands) {
    const Reach reach = operand.written && info.any_tiled() ? reach_of(op, operand) : Reach::kAll;
    replace_tensors(arguments[operand.position], [&](const at::Tensor& tensor) {
      return tensor.is_cpu() ? tensor
                             : operands.add(tensor, operand.written, op.kernel.tiles, reach);
    });
  }
  if (op.device_position) {
    arguments[*op.device_position] = c10::Device(c10::kCPU);
  }
  if (op.generator_position) {
    c10::IValue& generator = arguments[*op.generator_position];
    generator = runtime::host_generator(
        runtime::next_draw(generator.toOptional<at::Generator>(), info.device));
  }
}

void run_on_host(const Operator& op, const OperandInfo& info, Stack& stack) {
  const compat::ExcludedKeys below_autograd(kKeysAboveKernels);
  const runtime::ScratchScope scratch(info.device);
  const size_t first_result = stack.size() - op.argument_count;
  const ResultFormats formats =
      info.aclop_path ? ResultFormats(op, op.arguments(stack)) : ResultFormats();
  if (info.any_tiled() && run_on_slices(op, stack, [&] {
        HostOperands sources;
        relabel_arguments(op, info, op.arguments(stack), sources);
        run_relabelled(op, info, stack);
      })) {
    return;
  }
  HostOperands operands;
  relabel_arguments(op, info, op.arguments(stack), operands);
  if (!op.name.starts_with("aten::") && !is_built_in(op.name)) [[unlikely]] {
    operands.keep_aliases_alive();
  }

  run_relabelled(op, info, stack);

  operands.write_back();
  for (size_t position = first_result; position < stack.size(); ++position) {
    replace_tensors(stack[position], [&](const at::Tensor& result) {
      at::Tensor original = operands.original_of(result, op.returns_view);
      return original.defined()
                 ? original
                 : tensor::adopt(result, info.device, formats.of(position - first_result, result));
    });
  }
}

// cpu_tensor[npu_indices]: the card fetches the indices, and the CPU does the rest.
void index_on_host(const Operator& op, Stack& stack) {
  replace_tensors(op.arguments(stack)[1], [](const at::Tensor& index) { return index.cpu(); });
  for (const Operator::Operand& operand : op.operands) {
    for_each_tensor(op.arguments(stack)[operand.position], [&](const at::Tensor& tensor) {
      TORCH_CHECK(tensor.is_cpu(), "Expected all tensors to be on the same device. ", op.name,
                  " found at least two devices, cpu and ", tensor.device());
    });
  }
  op.handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

runtime::EventScope begin_aclnn_event(const Operator& op, const c10::IValue* arguments) {
  return runtime::begin_event(card::aclnn_name(op.overload, has_scalar_operand(op, arguments)));
}

}  // namespace

void run_relabelled(const Operator& op, const OperandInfo& info, Stack& stack) {
  if (op.kernel.on_host == nullptr || !op.kernel.on_host(stack)) {
    run_cpu_kernel(op, info, stack);
  }
}

void run_task(const Operator& op, const OperandInfo& info, Stack& stack) {
  const c10::IValue* arguments = op.arguments(stack);
  if (op.moves_bytes) {
    op.kernel.on_device(stack);
    return;
  }
  check_rules(op, info, arguments);
  if (makes_host_wait(op, arguments)) {
    runtime::synchronize_for_host(info.device);
  }

  runtime::EventScope event;
  if (info.aclop_path && op.card.aclop) {
    prepare_inputs(op, arguments);
  } else if (op.card.aclnn && runtime::profiling()) {
    event = begin_aclnn_event(op, arguments);
  }
  // Results of the aclop path may be tiled, which only adoption sees to.
  if (op.kernel.on_device == nullptr || info.aclop_path || !op.kernel.on_device(stack)) {
    run_on_host(op, info, stack);
  }
}

void launch(const Operator& op, Stack& stack) {
  const c10::IValue* arguments = op.arguments(stack);
  if (op.indexes_host && arguments[0].toTensor().is_cpu()) {
    index_on_host(op, stack);
    return;
  }
  const OperandInfo info = inspect_operands(op, arguments);
  runtime::translating_bad_alloc(op.name, [&] {
    if (observed()) {
      run_observed({op, info, stack}, [&] { run_task(op, info, stack); });
    } else {
      run_task(op, info, stack);
    }
  });
}

}  // namespace softnpu::launch
