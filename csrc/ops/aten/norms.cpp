// Layer, group and batch norm, and their backwards. Instance norm arrives as batch norm.
//
// The statistics are float32, as on the card and in PyTorch's fake kernels. Group norm is the
// exception in both: its statistics have the input's dtype. A wrong call is declined, so that the
// CPU's kernel raises PyTorch's message, except for the sizes that it would trust.
#include "ops/aten/norms.h"

#include <c10/util/accumulate.h>

#include "kernels/elementwise/norms.h"
#include "launch/kernel.h"
#include "ops/aten/out.h"
#include "ops/aten/pointwise.h"
#include "ops/elements.h"
#include "ops/matrices.h"
#include "ops/precision.h"
#include "runtime/context.h"
#include "tensor/tensors.h"

namespace softnpu::ops {
namespace {

using at::Tensor;
using c10::IntArrayRef;
using kernels::Norm;
using Optional = const std::optional<Tensor>&;
using Wanted = std::array<bool, 3>;
using Parameters = std::initializer_list<std::reference_wrapper<const std::optional<Tensor>>>;

bool is_readable(const Tensor& tensor) {
  return floating_element(tensor.scalar_type()) && holds_its_values(tensor);
}

// Whether those that are given have these sizes and one dtype: the input's, or float32. With
// `any_float`, a float32 input may also have 16-bit ones.
bool fit(const Tensor& input, Parameters parameters, IntArrayRef sizes, bool any_float = false) {
  std::optional<c10::ScalarType> dtype;
  for (Optional each : parameters) {
    if (given(each)) {
      if (!is_readable(*each) || each->sizes() != sizes ||
          (dtype && dtype != each->scalar_type())) {
        return false;
      }
      dtype = each->scalar_type();
    }
  }
  return !dtype || dtype == input.scalar_type() || dtype == c10::kFloat ||
         (any_float && input.scalar_type() == c10::kFloat);
}

void check_count(const char* name, const char* argument, Optional tensor, int64_t count) {
  TORCH_CHECK(given(tensor), name, ": ", argument, " must be given");
  TORCH_CHECK(tensor->numel() == count, name, ": ", argument, " must have ", count,
              " elements, got ", tensor->sizes());
}

// Raises for wrong sizes, and returns whether our kernels can read them.
bool fit_backward(const char* name, const Tensor& gradient, const Tensor& input, Optional mean,
                  Optional rstd, int64_t count) {
  TORCH_CHECK(gradient.sizes() == input.sizes(), name, ": grad_out must have the input's sizes ",
              input.sizes(), ", got ", gradient.sizes());
  check_count(name, "the mean", mean, count);
  check_count(name, "the rstd", rstd, count);
  return holds_its_values(gradient) && gradient.scalar_type() == input.scalar_type() &&
         is_readable(*mean) && is_readable(*rstd);
}

// The tensor itself if it is row-major float32.
Tensor as_floats(const Tensor& tensor) { return tensor::row_major(tensor).to(c10::kFloat); }

Norm shaped(const Tensor& input, int64_t batch, int64_t channels, int64_t pixels, int64_t groups) {
  return {*floating_element(input.scalar_type()), batch, channels, pixels, groups};
}

// A weight or bias, held while a kernel reads it.
class Parameter {
 public:
  explicit Parameter(Optional tensor)
      : dense_(given(tensor) ? tensor::row_major(*tensor) : Tensor()) {}

  kernels::Gain gain() const {
    return dense_.defined()
               ? kernels::Gain{dense_.const_data_ptr(), *floating_element(dense_.scalar_type())}
               : kernels::Gain{};
  }

 private:
  Tensor dense_;
};

struct Statistics {
  Tensor mean;
  Tensor rstd;
};

Statistics empty_statistics(const Tensor& input, IntArrayRef sizes) {
  return {empty_beside(input, sizes, c10::kFloat), empty_beside(input, sizes, c10::kFloat)};
}

Norm reading(Norm norm, const Tensor& dense_input, const Parameter& weight,
             const Statistics& statistics) {
  const auto floats = [](const Tensor& tensor) {
    return const_cast<float*>(tensor.const_data_ptr<float>());
  };
  norm.in = dense_input.const_data_ptr();
  norm.gain = weight.gain();
  norm.mean = floats(statistics.mean);
  norm.rstd = floats(statistics.rstd);
  return norm;
}

Tensor run_forward(const Norm& norm, const Tensor& input, Optional weight, Optional bias,
                   double epsilon, const Statistics& statistics, float* variance = nullptr) {
  Tensor out = empty_beside(input, input.sizes(), input.scalar_type());
  kernels::compute(
      reading(norm, tensor::row_major(input), Parameter(weight), statistics),
      kernels::NormOutput{Parameter(bias).gain(), epsilon, out.mutable_data_ptr(), variance},
      runtime::cores());
  return out;
}

// The gradients of the weight and the bias have `sizes`, and the dtype of `parameter` if it is
// given.
NormResults run_backward(const Norm& norm, const Tensor& gradient, const Tensor& input,
                         Optional weight, const Statistics& statistics, Wanted wanted,
                         IntArrayRef sizes, Optional parameter) {
  const Tensor to_input =
      wanted[0] ? empty_beside(input, input.sizes(), input.scalar_type()) : Tensor();
  const Tensor to_weight = empty_beside(input, sizes, c10::kFloat);
  const Tensor to_bias = empty_beside(input, sizes, c10::kFloat);
  kernels::compute(
      reading(norm, tensor::row_major(input), Parameter(weight),
              {as_floats(statistics.mean), as_floats(statistics.rstd)}),
      kernels::NormGradients{tensor::row_major(gradient).const_data_ptr(),
                             wanted[0] ? to_input.mutable_data_ptr() : nullptr,
                             to_weight.mutable_data_ptr<float>(), to_bias.mutable_data_ptr<float>(),
                             !norm.frozen && is_half(statistics.mean.scalar_type())},
      runtime::cores());
  const c10::ScalarType dtype = (given(parameter) ? *parameter : input).scalar_type();
  return std::tuple(to_input, wanted[1] ? to_weight.to(dtype) : Tensor(),
                    wanted[2] ? to_bias.to(dtype) : Tensor());
}

std::optional<Norm> describe_layer_norm(const Tensor& input, IntArrayRef shape, Optional weight,
                                        Optional bias) {
  const int64_t leading = input.dim() - std::ssize(shape);
  if (!is_readable(input) || shape.empty() || leading < 0 ||
      input.sizes().slice(leading) != shape ||
      !fit(input, {weight, bias}, shape, /*any_float=*/true)) {
    return std::nullopt;
  }
  const int64_t width = c10::multiply_integers(shape);
  return width == 0 ? std::nullopt
                    : std::optional(shaped(input, input.numel() / width, width, 1, 1));
}

// The commonest call, which needs no copy, skips the relabelling.
NormResults flat_layer_norm(const Tensor& input, IntArrayRef shape, Optional weight, Optional bias,
                            double epsilon) {
  const auto is_flat = [](const Tensor& tensor) {
    return !tensor.is_cpu() && flat_element(tensor);
  };
  if (!is_flat(input) || (given(weight) && !is_flat(*weight)) || (given(bias) && !is_flat(*bias))) {
    return std::nullopt;
  }
  return ops::layer_norm(input, shape, weight, bias, epsilon);
}

NormResults layer_norm_backward(const Tensor& gradient, const Tensor& input, IntArrayRef shape,
                                const Tensor& mean, const Tensor& rstd, Optional weight,
                                Optional bias, Wanted wanted) {
  const std::optional<Norm> norm = describe_layer_norm(input, shape, weight, bias);
  const int64_t leading = std::max<int64_t>(0, input.dim() - std::ssize(shape));
  const int64_t rows = c10::multiply_integers(input.sizes().slice(0, leading));
  if (!fit_backward("native_layer_norm_backward", gradient, input, mean, rstd, rows) || !norm) {
    return std::nullopt;
  }
  return run_backward(*norm, gradient, input, weight, {mean, rstd},
                      {wanted[0], wanted[1] && given(weight), wanted[2] && given(bias)}, shape,
                      given(weight) ? weight : bias);
}

std::optional<Norm> describe_group_norm(const Tensor& input, Parameters parameters, int64_t batch,
                                        int64_t channels, int64_t pixels, int64_t groups) {
  TORCH_CHECK(input.dim() >= 2 && input.size(0) == batch && input.size(1) == channels &&
                  c10::multiply_integers(input.sizes().slice(2)) == pixels,
              "native_group_norm: N, C and HxW must describe the input's sizes ", input.sizes(),
              ", got ", batch, ", ", channels, " and ", pixels);
  TORCH_CHECK(groups > 0 && channels % groups == 0, "native_group_norm: group must divide ",
              channels, " channels, got ", groups);
  if (!is_readable(input) || input.numel() == 0 || !fit(input, parameters, channels)) {
    return std::nullopt;
  }
  return shaped(input, batch, channels, pixels, groups);
}

NormResults group_norm_backward(const Tensor& gradient, const Tensor& input, const Tensor& mean,
                                const Tensor& rstd, Optional weight, int64_t batch,
                                int64_t channels, int64_t pixels, int64_t groups, Wanted wanted) {
  const auto norm = describe_group_norm(input, {weight}, batch, channels, pixels, groups);
  if (!fit_backward("native_group_norm_backward", gradient, input, mean, rstd, batch * groups) ||
      !norm) {
    return std::nullopt;
  }
  return run_backward(*norm, gradient, input, weight, {mean, rstd}, wanted, channels, weight);
}

std::optional<Norm> describe_batch_norm(const Tensor& input, Optional weight, Optional bias,
                                        Optional running_mean, Optional running_var,
                                        bool training) {
  constexpr const char* kName = "batch_norm";
  TORCH_CHECK(input.dim() >= 2, kName, ": the input needs at least 2 dimensions, got ",
              input.sizes());
  const int64_t channels = input.size(1);
  const auto check = [&](const char* argument, Optional tensor, bool needed) {
    if (needed || given(tensor)) {
      check_count(kName, argument, tensor, channels);
    }
  };
  check("weight", weight, false);
  check("bias", bias, false);
  check("running_mean", running_mean, !training);
  check("running_var", running_var, !training);
  if (!is_readable(input) || input.numel() == 0 || given(running_mean) != given(running_var) ||
      !fit(input, {weight, bias, running_mean, running_var}, channels)) {
    return std::nullopt;
  }
  Norm norm =
      shaped(input, input.size(0), channels, input.numel() / (input.size(0) * channels), channels);
  norm.over_batch = true;
  norm.frozen = !training;
  return norm;
}

Statistics frozen_statistics(const Tensor& running_mean, const Tensor& running_var,
                             double epsilon) {
  const Tensor mean = as_floats(running_mean);
  const Tensor variance = as_floats(running_var);
  Statistics statistics = empty_statistics(mean, mean.sizes());
  std::copy_n(mean.const_data_ptr<float>(), mean.numel(),
              statistics.mean.mutable_data_ptr<float>());
  const auto* variances = variance.const_data_ptr<float>();
  std::transform(variances, variances + mean.numel(), statistics.rstd.mutable_data_ptr<float>(),
                 [=](double value) { return static_cast<float>(1 / std::sqrt(value + epsilon)); });
  return statistics;
}

// running = kept * running + taken * values
void blend(const Tensor& running, double kept, const Tensor& values, double taken) {
  const Tensor wide = as_floats(running);
  auto* to = wide.mutable_data_ptr<float>();
  std::transform(
      to, to + wide.numel(), values.const_data_ptr<float>(), to,
      [=](double old, double value) { return static_cast<float>(kept * old + taken * value); });
  if (!wide.is_same(running)) {
    running.copy_(wide);
  }
}

NormResults batch_norm(const Tensor& input, Optional weight, Optional bias, Optional running_mean,
                       Optional running_var, bool training, double momentum, double epsilon) {
  const auto norm = describe_batch_norm(input, weight, bias, running_mean, running_var, training);
  if (!norm) {
    return std::nullopt;
  }
  const Statistics statistics = training ? empty_statistics(input, norm->channels)
                                         : frozen_statistics(*running_mean, *running_var, epsilon);
  const bool updates = training && given(running_mean);
  const Tensor variance = updates ? empty_beside(input, norm->channels, c10::kFloat) : Tensor();
  Tensor out = run_forward(*norm, input, weight, bias, epsilon, statistics,
                           updates ? variance.mutable_data_ptr<float>() : nullptr);
  if (updates) {
    const auto count = static_cast<double>(norm->batch * norm->pixels);
    blend(*running_mean, 1 - momentum, statistics.mean, momentum);
    blend(*running_var, 1 - momentum, variance, momentum * count / (count - 1));
  }
  return std::tuple(std::move(out), statistics.mean, statistics.rstd);
}

NormResults batch_norm_out(const Tensor& input, Optional weight, Optional bias,
                           Optional running_mean, Optional running_var, bool training,
                           double momentum, double epsilon, Tensor& out, Tensor& mean,
                           Tensor& rstd) {
  if (out.scalar_type() != input.scalar_type() || !is_readable(mean) || !is_readable(rstd)) {
    return std::nullopt;
  }
  const NormResults results =
      batch_norm(input, weight, bias, running_mean, running_var, training, momentum, epsilon);
  if (!results) {
    return std::nullopt;
  }
  const auto& [new_out, new_mean, new_rstd] = *results;
  return std::tuple(copy_into(out, new_out), copy_into(mean, new_mean), copy_into(rstd, new_rstd));
}

NormResults batch_norm_without_running(const Tensor& input, Optional weight, Optional bias,
                                       bool training, double momentum, double epsilon) {
  return batch_norm(input, weight, bias, {}, {}, training, momentum, epsilon);
}

NormResults batch_norm_without_running_out(const Tensor& input, Optional weight, Optional bias,
                                           bool training, double momentum, double epsilon,
                                           Tensor& out, Tensor& mean, Tensor& rstd) {
  return batch_norm_out(input, weight, bias, {}, {}, training, momentum, epsilon, out, mean, rstd);
}

// The fourth result is cuDNN's, and empty.
using ResultsAndReserve = std::optional<std::tuple<Tensor, Tensor, Tensor, Tensor>>;

ResultsAndReserve with_reserve(const NormResults& results, const Tensor& reserve) {
  return results ? ResultsAndReserve(std::tuple_cat(*results, std::tuple(reserve))) : std::nullopt;
}

template <bool kTraining>
ResultsAndReserve batch_norm_with_reserve(const Tensor& input, Optional weight, Optional bias,
                                          Optional running_mean, Optional running_var,
                                          double momentum, double epsilon) {
  return with_reserve(
      batch_norm(input, weight, bias, running_mean, running_var, kTraining, momentum, epsilon),
      empty_beside(input, {0}, c10::kByte));
}

ResultsAndReserve batch_norm_with_reserve_out(const Tensor& input, Optional weight, Optional bias,
                                              Optional running_mean, Optional running_var,
                                              double momentum, double epsilon, Tensor& out,
                                              Tensor& mean, Tensor& rstd, const Tensor& reserve) {
  return with_reserve(batch_norm_out(input, weight, bias, running_mean, running_var, true, momentum,
                                     epsilon, out, mean, rstd),
                      reserve);
}

NormResults batch_norm_backward(const Tensor& gradient, const Tensor& input, Optional weight,
                                Optional running_mean, Optional running_var, Optional mean,
                                Optional rstd, bool training, double epsilon, Wanted wanted) {
  const auto norm = describe_batch_norm(input, weight, {}, running_mean, running_var, training);
  const bool fits =
      fit_backward("batch_norm_backward", gradient, input, training ? mean : running_mean,
                   training ? rstd : running_var, input.size(1));
  if (input.numel() == 0) {  // the CPU's kernel would divide by zero
    const auto zeros = [&](bool is_wanted) {
      return is_wanted ? (given(weight) ? *weight : input).new_zeros({input.size(1)}) : Tensor();
    };
    return std::tuple(wanted[0] ? input.clone() : Tensor(), zeros(wanted[1]), zeros(wanted[2]));
  }
  if (!norm || !fits) {
    return std::nullopt;
  }
  return run_backward(
      *norm, gradient, input, weight,
      training ? Statistics{*mean, *rstd} : frozen_statistics(*running_mean, *running_var, epsilon),
      wanted, norm->channels, weight);
}

NormResults batch_norm_backward_with_reserve(const Tensor& gradient, const Tensor& input,
                                             Optional weight, Optional running_mean,
                                             Optional running_var, Optional mean, Optional rstd,
                                             bool training, double epsilon, Wanted wanted,
                                             const Tensor& /*reserve*/) {
  return batch_norm_backward(gradient, input, weight, running_mean, running_var, mean, rstd,
                             training, epsilon, wanted);
}

const launch::Kernels kNormsKernels = {
    launch::on_device<flat_layer_norm>("aten::native_layer_norm"),
    launch::on_host<ops::layer_norm>("aten::native_layer_norm"),
    launch::on_host<layer_norm_backward>("aten::native_layer_norm_backward"),
    launch::on_host<ops::group_norm>("aten::native_group_norm"),
    launch::on_host<group_norm_backward>("aten::native_group_norm_backward"),
    launch::on_host<batch_norm>("aten::native_batch_norm"),
    launch::on_host<batch_norm>("aten::_native_batch_norm_legit"),
    launch::on_host<batch_norm_out>("aten::native_batch_norm.out"),
    launch::on_host<batch_norm_out>("aten::_native_batch_norm_legit.out"),
    launch::on_host<batch_norm_without_running>("aten::_native_batch_norm_legit.no_stats"),
    launch::on_host<batch_norm_without_running_out>("aten::_native_batch_norm_legit.no_stats_out"),
    launch::on_host<batch_norm_with_reserve<true>>("aten::_batch_norm_with_update"),
    launch::on_host<batch_norm_with_reserve_out>("aten::_batch_norm_with_update.out"),
    launch::on_host<batch_norm_with_reserve<false>>("aten::_batch_norm_no_update"),
    launch::on_host<batch_norm_backward>("aten::native_batch_norm_backward"),
    launch::on_host<batch_norm_backward_with_reserve>("aten::batch_norm_backward"),
};

}  // namespace

NormResults layer_norm(const Tensor& input, IntArrayRef shape, Optional weight, Optional bias,
                       double epsilon) {
  const std::optional<Norm> norm = describe_layer_norm(input, shape, weight, bias);
  if (!norm) {
    return std::nullopt;
  }
  c10::DimVector one_a_row(input.sizes());
  std::fill(one_a_row.end() - std::ssize(shape), one_a_row.end(), 1);
  Statistics statistics = empty_statistics(input, one_a_row);
  Tensor out = run_forward(*norm, input, weight, bias, epsilon, statistics);
  return std::tuple(std::move(out), std::move(statistics.mean), std::move(statistics.rstd));
}

NormResults group_norm(const Tensor& input, Optional weight, Optional bias, int64_t batch,
                       int64_t channels, int64_t pixels, int64_t groups, double epsilon) {
  const auto norm = describe_group_norm(input, {weight, bias}, batch, channels, pixels, groups);
  if (!norm) {
    return std::nullopt;
  }
  const Statistics statistics = empty_statistics(input, {batch, groups});
  Tensor out = run_forward(*norm, input, weight, bias, epsilon, statistics);
  return std::tuple(std::move(out), statistics.mean.to(input.scalar_type()),
                    statistics.rstd.to(input.scalar_type()));
}

}  // namespace softnpu::ops
