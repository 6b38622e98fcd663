#include "ops/declare/formula.h"

#include "compat/autograd.h"
#include "launch/op_info.h"
#include "ops/declare/gradients.h"
#include "runtime/launch_context.h"

namespace softnpu::ops::npu {
namespace {

// In float32 if it is floating, and apart from the caller's tensor, which must not require grad.
Tensor formula_operand(const Tensor& tensor) {
  const ScalarType dtype = tensor.is_floating_point() ? c10::kFloat : tensor.scalar_type();
  return tensor.to(dtype, /*non_blocking=*/false, /*copy=*/tensor.is_inference()).detach();
}

}  // namespace

c10::FunctionSchema derived_schema(const Declaration& forward, const c10::FunctionSchema& schema) {
  std::vector<c10::Argument> arguments;
  arguments.reserve(forward.differentiable.size() + schema.arguments().size());
  for (const size_t result : forward.differentiable) {
    arguments.emplace_back(c10::str("grad_", result));
  }
  std::ranges::copy(schema.arguments(), std::back_inserter(arguments));
  return {c10::str("softnpu::", Call(schema, nullptr).name(), "_backward"), schema.overload_name(),
          std::move(arguments), std::vector<c10::Argument>(forward.gradients.size())};
}

Shapes plan_derived(const Declaration& forward, const Call& call) {
  const Shapes results = forward.plan(call.with_limits(false));
  auto gradient = call.schema().arguments().begin();
  for (const size_t result : forward.differentiable) {
    const Name name = (gradient++)->name();
    call.check_dtype(name, results[result].dtype);
    call.check_sizes(name, results[result].sizes);
  }
  return like_arguments(call, forward.gradients);
}

Tensors compute_derived(const Declaration& forward, const HostCall& call) {
  const Shapes planned = forward.plan(call.with_limits(false));
  const compat::RecordingScope recording;
  const runtime::ContextScope followed(&runtime::LaunchContext::formula);
  Values arguments(call.arguments().begin(), call.arguments().end());
  for (c10::IValue& argument : arguments) {
    launch::replace_tensors(argument, formula_operand);
  }
  const HostCall formula(Call(call.schema(), arguments.data()), planned);
  std::vector<Name> given = forward.gradients;
  std::erase_if(given, [&](Name name) { return !call.has(name); });
  torch::autograd::edge_list leaves;
  bool any_empty = false;  // a formula may then skip all of its work
  for (const Name name : given) {
    leaves.push_back(compat::gradient_edge(formula.tensor(name).set_requires_grad(true)));
    any_empty = any_empty || formula.tensor(name).numel() == 0;
  }

  const Tensors results = forward.compute(formula);
  torch::autograd::edge_list roots;
  Tensors incoming;
  for (size_t index = 0; index < forward.differentiable.size(); ++index) {
    const Tensor& result = results[forward.differentiable[index]];
    const Tensor& gradient = arguments[index].toTensor();
    if (result.defined() && result.requires_grad()) {
      roots.push_back(compat::gradient_edge(result));
      incoming.push_back(gradient.reshape(result.sizes()));
    } else {
      TORCH_INTERNAL_ASSERT(any_empty || gradient.numel() == 0, call.name(),
                            ": autograd cannot follow the formula of ", forward.name);
    }
  }
  Tensors reached =
      roots.empty() ? Tensors(leaves.size()) : compat::run_backward(roots, incoming, leaves);

  Tensors gradients;
  auto next = reached.begin();
  for (const Name name : forward.gradients) {
    gradients.push_back(call.has(name) ? std::move(*next++) : Tensor());
    TORCH_INTERNAL_ASSERT(
        gradients.back().defined() || !call.has(name) || any_empty || roots.empty(), call.name(),
        ": autograd cannot follow '", name, "' through the formula of ", forward.name);
  }
  return gradients;
}

}  // namespace softnpu::ops::npu
