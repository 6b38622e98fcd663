#include "ops/aten/rms_norm.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <limits>
#include <numeric>

#include "kernels/elementwise/layers.h"
#include "launch/kernel.h"
#include "ops/elements.h"
#include "runtime/context.h"
#include "tensor/tensors.h"

namespace softnpu::ops {
namespace {

using at::Tensor;

kernels::Gain gain_of(const Tensor& gamma) {
  return gamma.defined()
             ? kernels::Gain{gamma.const_data_ptr(), *floating_element(gamma.scalar_type())}
             : kernels::Gain{};
}

using Pair = std::tuple<Tensor, Tensor>;

bool fits_rms_kernel(const Tensor& input, c10::IntArrayRef row, const Tensor& weight) {
  const auto axes = std::ssize(row);
  return floating_element(input.scalar_type()) && axes >= 1 && axes <= input.dim() &&
         input.sizes().slice(input.dim() - axes) == row && input.numel() > 0 &&
         (!weight.defined() ||
          (weight.scalar_type() == input.scalar_type() && weight.sizes() == row));
}

std::optional<Pair> fused_rms_norm(const Tensor& input, c10::IntArrayRef row,
                                   const std::optional<Tensor>& weight,
                                   std::optional<double> epsilon) {
  const Tensor gamma = weight.value_or(Tensor());
  if (!fits_rms_kernel(input, row, gamma)) {
    return std::nullopt;
  }
  std::vector<Tensor> results =
      RmsRows(input, std::ssize(row), gamma)
          .normalized(epsilon.value_or(std::numeric_limits<float>::epsilon()));
  return Pair(std::move(results[0]), std::move(results[1]));
}

std::vector<Tensor> rms_gradients_by_formula(const Tensor& dy, const Tensor& input,
                                             c10::IntArrayRef row, const Tensor& rstd,
                                             const Tensor& gamma) {
  std::vector<int64_t> axes(row.size());
  std::iota(axes.begin(), axes.end(), -std::ssize(row));
  const Tensor unit = input * rstd;
  const Tensor slope = gamma.defined() ? dy * gamma : dy;
  return {((slope - unit * (slope * unit).mean(axes, /*keepdim=*/true)) * rstd).to(input.dtype()),
          (dy * unit).sum_to_size(row)};
}

// It cannot decline a call, since the CPU has no kernel for this operator.
Pair fused_rms_norm_backward(const Tensor& dy, const Tensor& input, c10::IntArrayRef row,
                             const Tensor& rstd, const std::optional<Tensor>& weight,
                             std::array<bool, 2> wanted) {
  const Tensor gamma = weight.value_or(Tensor());
  const bool fits = fits_rms_kernel(input, row, gamma) && dy.sizes() == input.sizes() &&
                    dy.dtype() == input.dtype() && rstd.scalar_type() == c10::kFloat &&
                    rstd.numel() == input.numel() / c10::multiply_integers(row);
  std::vector<Tensor> results = fits ? RmsRows(input, std::ssize(row), gamma).gradients(dy, rstd)
                                     : rms_gradients_by_formula(dy, input, row, rstd, gamma);
  return {wanted[0] ? std::move(results[0]) : Tensor(),
          wanted[1] && gamma.defined() ? results[1].to(gamma.dtype()) : Tensor()};
}

const launch::Kernels kRmsNormKernels = {
    launch::on_host<fused_rms_norm>("aten::_fused_rms_norm"),
    launch::on_host<fused_rms_norm_backward>("aten::_fused_rms_norm_backward"),
};

}  // namespace

RmsRows::RmsRows(const Tensor& input, int64_t axes, const Tensor& gamma)
    : input_(tensor::row_major(input)),
      gamma_(gamma.defined() ? tensor::row_major(gamma) : gamma),
      outer_(input_.sizes().slice(0, input.dim() - axes)),
      inner_(input_.sizes().slice(input.dim() - axes)) {}

std::vector<Tensor> RmsRows::normalized(double epsilon, const Tensor& addend) const {
  std::vector<int64_t> rstd_sizes = outer_.vec();
  rstd_sizes.resize(input_.dim(), 1);
  const c10::ScalarType dtype = input_.scalar_type();
  std::vector<Tensor> results = {at::empty(input_.sizes(), dtype),
                                 at::empty(rstd_sizes, c10::kFloat)};
  kernels::RmsNorm work{*floating_element(dtype),       c10::multiply_integers(outer_),
                        c10::multiply_integers(inner_), gain_of(gamma_),
                        static_cast<float>(epsilon),    input_.const_data_ptr(),
                        results[0].mutable_data_ptr(),  results[1].mutable_data_ptr<float>()};
  if (addend.defined()) {
    work.addend = addend.const_data_ptr();
    work.sum = results.emplace_back(at::empty(input_.sizes(), dtype)).mutable_data_ptr();
  }
  kernels::compute(work, runtime::cores());
  return results;
}

std::vector<Tensor> RmsRows::gradients(const Tensor& out_gradient, const Tensor& rstd) const {
  const Tensor dy = tensor::row_major(out_gradient);
  const Tensor scales = tensor::row_major(rstd);
  const c10::ScalarType dtype = input_.scalar_type();
  std::vector<Tensor> results = {at::empty(input_.sizes(), dtype), at::empty(inner_, c10::kFloat)};
  kernels::compute(
      kernels::RmsNormGradient{*floating_element(dtype), c10::multiply_integers(outer_),
                               c10::multiply_integers(inner_), gain_of(gamma_), dy.const_data_ptr(),
                               input_.const_data_ptr(), scales.const_data_ptr<float>(),
                               results[0].mutable_data_ptr(), results[1].mutable_data_ptr<float>()},
      runtime::cores());
  return results;
}

}  // namespace softnpu::ops
