// Autocast: the precision in which the card runs each operator.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <array>
#include <span>
#include <vector>

#include "compat/dispatch.h"
#include "compat/kernels.h"
#include "runtime/errors.h"

namespace softnpu::ops {
namespace {

// clang-format off
constexpr std::array kLowerPrecision = {
    "_convolution", "_convolution.deprecated", "convolution", "conv1d", "conv2d", "conv3d",
    "conv_tbc", "conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input",
    "cudnn_convolution", "cudnn_convolution_transpose", "prelu", "addmm", "addmv", "addr", "addbmm",
    "baddbmm", "bmm", "mm", "mv", "matmul", "einsum", "linear", "chain_matmul", "linalg_multi_dot",
    "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "_thnn_fused_lstm_cell",
    "_thnn_fused_gru_cell", "scaled_dot_product_attention", "_scaled_dot_product_flash_attention"};

constexpr std::array kFloat32 = {
    "acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log2", "log10", "log1p",
    "reciprocal", "rsqrt", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "softplus",
    "layer_norm", "native_layer_norm", "group_norm", "frobenius_norm.dim", "nuclear_norm",
    "nuclear_norm.dim", "cosine_similarity", "dist", "pdist", "cdist", "renorm", "logsumexp",
    "kl_div", "binary_cross_entropy_with_logits", "nll_loss2d", "nll_loss", "poisson_nll_loss",
    "cosine_embedding_loss", "hinge_embedding_loss", "l1_loss", "smooth_l1_loss", "huber_loss",
    "mse_loss", "margin_ranking_loss", "multilabel_margin_loss", "soft_margin_loss",
    "triplet_margin_loss", "multi_margin_loss"};

// Each of these ends with `ScalarType? dtype`.
constexpr std::array kFloat32UnlessGiven = {
    "sum", "sum.dim_IntList", "prod", "prod.dim_int", "softmax.int", "log_softmax.int", "cumsum",
    "cumprod", "linalg_vector_norm", "linalg_matrix_norm", "linalg_matrix_norm.str_ord"};

constexpr std::array kWidestInput = {
    "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "grid_sampler", "index_put",
    "tensordot", "scatter_add"};
// clang-format on

constexpr auto kNpu = c10::DeviceType::PrivateUse1;

// Keeps the casts, and the operators that the call decomposes into, from being autocast again.
struct NoAutocast : compat::ExcludedKeys {
  NoAutocast() : compat::ExcludedKeys(c10::DispatchKey::AutocastPrivateUse1) {}
};

bool is_eligible(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_privateuseone() && tensor.is_floating_point() &&
         tensor.scalar_type() != at::kDouble;
}

std::span<c10::IValue> arguments(const c10::OperatorHandle& op, c10::Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

void call_in(at::ScalarType dtype, const c10::OperatorHandle& op, c10::Stack* stack) {
  const NoAutocast guard;
  for (c10::IValue& argument : arguments(op, *stack)) {
    if (argument.isTensor()) {
      argument = compat::cached_cast(dtype, argument.toTensor(), kNpu);
    } else if (argument.isTensorList()) {
      std::vector<at::Tensor> tensors = argument.toTensorVector();
      for (at::Tensor& tensor : tensors) {
        tensor = compat::cached_cast(dtype, tensor, kNpu);
      }
      argument = std::move(tensors);
    }
  }
  op.callBoxed(stack);
}

void in_lower_precision(const c10::OperatorHandle& op, c10::Stack* stack) {
  call_in(compat::get_autocast_dtype(kNpu), op, stack);
}

void in_float32(const c10::OperatorHandle& op, c10::Stack* stack) {
  call_in(at::kFloat, op, stack);
}

void in_float32_unless_given(const c10::OperatorHandle& op, c10::Stack* stack) {
  const NoAutocast guard;
  if (stack->back().isNone() && is_eligible(arguments(op, *stack).front().toTensor())) {
    stack->back() = at::kFloat;
  }
  op.callBoxed(stack);
}

// These overloads of norm take no dtype; each has a twin that takes one last.
void norm_in_float32(const c10::OperatorHandle& op, c10::Stack* stack) {
  const NoAutocast guard;
  if (!is_eligible(arguments(op, *stack).front().toTensor())) {
    op.callBoxed(stack);
    return;
  }
  const bool whole = op.operator_name().overload_name == "Scalar";
  stack->emplace_back(at::kFloat);
  c10::Dispatcher::singleton()
      .findSchemaOrThrow("aten::norm", whole ? "ScalarOpt_dtype" : "ScalarOpt_dim_dtype")
      .callBoxed(stack);
}

void in_widest_input(const c10::OperatorHandle& op, c10::Stack* stack) {
  const at::ScalarType lower = compat::get_autocast_dtype(kNpu);
  at::ScalarType widest = lower;
  auto declared = op.schema().arguments().begin();
  for (const c10::IValue& argument : arguments(op, *stack)) {
    // As in PyTorch, an optional tensor is cast but has no say.
    const bool has_say = (declared++)->type()->kind() == c10::TypeKind::TensorType;
    if (!has_say || !is_eligible(argument.toTensor())) {
      continue;
    }
    const at::ScalarType dtype = argument.toTensor().scalar_type();
    TORCH_CHECK(widest == at::kFloat || dtype == at::kFloat || dtype == lower,
                op.operator_name().name, ": autocast to ", lower, " cannot promote ", dtype,
                runtime::error_suffix(runtime::ErrorCode::kType));
    if (dtype == at::kFloat) {
      widest = at::kFloat;
    }
  }
  call_in(widest, op, stack);
}

void refuse_binary_cross_entropy(const c10::OperatorHandle& /*op*/, c10::Stack* /*stack*/) {
  TORCH_CHECK(false,
              "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to "
              "autocast. Drop the sigmoid before them, and use binary_cross_entropy_with_logits "
              "or BCEWithLogitsLoss.",
              runtime::error_suffix(runtime::ErrorCode::kUnsupported));
}

template <c10::KernelFunction::BoxedKernelFunction* Policy>
void apply_policy(torch::Library& library, std::span<const char* const> operators) {
  for (const char* name : operators) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<Policy>());
  }
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  apply_policy<in_lower_precision>(library, kLowerPrecision);
  apply_policy<in_float32>(library, kFloat32);
  apply_policy<in_float32_unless_given>(library, kFloat32UnlessGiven);
  apply_policy<norm_in_float32>(library, std::array{"norm.Scalar", "norm.ScalarOpt_dim"});
  apply_policy<in_widest_input>(library, kWidestInput);
  apply_policy<refuse_binary_cross_entropy>(library, std::array{"binary_cross_entropy"});
}

}  // namespace
}  // namespace softnpu::ops
