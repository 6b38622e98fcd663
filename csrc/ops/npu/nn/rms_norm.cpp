// RMS norm: the card's operators, and PyTorch's own on the same kernel.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include <limits>
#include <numeric>

#include "kernels/elementwise/layers.h"
#include "ops/declare/declaration.h"
#include "ops/elements.h"
#include "runtime/context.h"
#include "tensor/tensors.h"

namespace softnpu::ops::npu {
namespace {

kernels::Element element_of(const Tensor& tensor) {
  return *floating_element(tensor.scalar_type());
}

// The last `axes` dimensions of an input are one row, which `gamma` multiplies if it is defined.
class Rows {
 public:
  Rows(const Tensor& input, int64_t axes, const Tensor& gamma)
      : input_(tensor::row_major(input)),
        gamma_(gamma.defined() ? tensor::row_major(gamma) : gamma),
        outer_(input_.sizes().slice(0, input.dim() - axes)),
        inner_(input_.sizes().slice(input.dim() - axes)) {}

  // Gives y and rstd, and with an addend the sum.
  Tensors normalized(double epsilon, const Tensor& addend = {}) const {
    std::vector<int64_t> rstd_sizes = outer_.vec();
    rstd_sizes.resize(input_.dim(), 1);
    Tensors results = {empty_like_input(), at::empty(rstd_sizes, c10::kFloat)};
    kernels::RmsNorm work{element_of(input_),
                          c10::multiply_integers(outer_),
                          c10::multiply_integers(inner_),
                          gain(),
                          static_cast<float>(epsilon),
                          input_.const_data_ptr(),
                          results[0].mutable_data_ptr(),
                          results[1].mutable_data_ptr<float>()};
    if (addend.defined()) {
      work.addend = addend.const_data_ptr();
      work.sum = results.emplace_back(empty_like_input()).mutable_data_ptr();
    }
    kernels::compute(work, runtime::cores());
    return results;
  }

  // Of the input, and in float32 of gamma.
  Tensors gradients(const Tensor& out_gradient, const Tensor& rstd) const {
    const Tensor dy = tensor::row_major(out_gradient);
    const Tensor scales = tensor::row_major(rstd);
    Tensors results = {empty_like_input(), at::empty(inner_, c10::kFloat)};
    kernels::compute(
        kernels::RmsNormGradient{
            element_of(input_), c10::multiply_integers(outer_), c10::multiply_integers(inner_),
            gain(), dy.const_data_ptr(), input_.const_data_ptr(), scales.const_data_ptr<float>(),
            results[0].mutable_data_ptr(), results[1].mutable_data_ptr<float>()},
        runtime::cores());
    return results;
  }

 private:
  Tensor empty_like_input() const { return at::empty(input_.sizes(), input_.scalar_type()); }

  kernels::Gain gain() const {
    return gamma_.defined() ? kernels::Gain{gamma_.const_data_ptr(), element_of(gamma_)}
                            : kernels::Gain{};
  }

  Tensor input_;
  Tensor gamma_;
  c10::IntArrayRef outer_;
  c10::IntArrayRef inner_;
};

Rows rows_of(const Call& call, Name input) {
  return {call.tensor(input), call.tensor("gamma").dim(), call.tensor("gamma")};
}

// Checks the input against gamma, and gives the shape of rstd.
Shape plan_statistic(const Call& call, Name input) {
  const Tensor& x = call.tensor(input);
  call.check_dtype(input, kFloats);
  call.check_rank(input, 1, 8);
  call.check_rank("gamma", 1, x.dim());
  const int64_t outer = x.dim() - call.tensor("gamma").dim();
  call.check_sizes("gamma", x.sym_sizes().slice(outer));
  if (call.tensor("gamma").scalar_type() != c10::kFloat) {
    call.check_dtype("gamma", x.scalar_type());
  }
  Sizes sizes = sizes_of(x);
  std::fill(sizes.begin() + outer, sizes.end(), 1);
  return {sizes, c10::kFloat};
}

Shapes plan_rms_norm(const Call& call) {
  return {like(call.tensor("input")), plan_statistic(call, "input")};
}

Tensors rms_norm(const HostCall& call) {
  return rows_of(call, "input").normalized(call.real("epsilon"));
}

Gradients rms_norm_gradients(const SavedCall& call) {
  const Values gradients = call.invoke("npu::npu_rms_norm_backward",
                                       {{"dy", call.gradient()}, {"rstd", call.result(1)}});
  return {{"input", gradients[0]}, {"gamma", gradients[1]}};
}

Shapes plan_rms_norm_backward(const Call& call) {
  const Shape rstd = plan_statistic(call, "input");
  call.check_like("dy", call.tensor("input"));
  call.check_dtype("rstd", c10::kFloat);
  call.check(call.tensor("rstd").sym_numel() == c10::multiply_integers(rstd.sizes), "rstd",
             "must have sizes ", c10::SymIntArrayRef(rstd.sizes), ", got ",
             call.tensor("rstd").sym_sizes());
  return {like(call.tensor("input")), like(call.tensor("gamma"), c10::kFloat)};
}

Tensors rms_norm_backward(const HostCall& call) {
  return rows_of(call, "input").gradients(call.tensor("dy"), call.tensor("rstd"));
}

Shapes plan_add(const Call& call) {
  const Tensor& x1 = call.tensor("x1");
  const Shape rstd = plan_statistic(call, "x1");
  call.check_like("x2", x1);
  call.check_dtype("gamma", x1.scalar_type());
  return {like(x1), rstd, like(x1)};
}

Shapes plan_add_not_empty(const Call& call) {
  call.check_not_empty("x1");
  return plan_add(call);
}

Tensors add(const HostCall& call) {
  return rows_of(call, "x1").normalized(call.real("epsilon"), call.dense("x2"));
}

Shapes plan_add_cast(const Call& call) {
  call.check_dtype("x1", kHalves);
  Shapes shapes = plan_add(call);
  shapes.insert(shapes.begin(), like(call.tensor("x1"), c10::kFloat));
  return shapes;
}

Tensors add_cast(const HostCall& call) {
  Tensors results = Rows(call.wide("x1"), call.tensor("gamma").dim(), call.tensor("gamma"))
                        .normalized(call.real("epsilon"), tensor::row_major(call.wide("x2")));
  results.insert(results.begin() + 1, results[0].to(call.tensor("x1").scalar_type()));
  return results;
}

Tensors add_in_place(const HostCall& call) {
  Tensors results = add(call);
  call.tensor("x1").copy_(results[0]);
  call.tensor("x2").copy_(results[2]);
  return {results[1]};
}

const Declarations kRmsNormOperators = {
    {.name = "npu_rms_norm",
     .plan = plan_rms_norm,
     .compute = rms_norm,
     .backward = rms_norm_gradients,
     .saves = {"input", "gamma"},
     .saves_results = {1},
     .modes = "over any last axes; `gamma` in the input's dtype or float32"},
    {.name = "npu_rms_norm_backward",
     .plan = plan_rms_norm_backward,
     .compute = rms_norm_backward,
     .modes = "`gamma`'s gradient is float32"},
    {.name = "npu_add_rms_norm",
     .plan = plan_add_not_empty,
     .compute = add,
     .modes = "gives y, rstd and the sum"},
    {.name = "npu_add_rms_norm_cast",
     .plan = plan_add_cast,
     .compute = add_cast,
     .modes = "gives y in float32, y, rstd and the sum"},
    {.name = "npu_add_rms_norm_v2",
     .plan = [](const Call& call) -> Shapes { return {plan_add_not_empty(call)[1]}; },
     .compute = add_in_place,
     .modes = "y replaces `x1`, and the sum `x2`"},
};

// PyTorch's rms_norm arrives as these two.

using Pair = std::tuple<Tensor, Tensor>;

bool fits_kernel(const Tensor& input, c10::IntArrayRef row, const Tensor& weight) {
  const auto axes = std::ssize(row);
  return floating_element(input.scalar_type()) && axes >= 1 && axes <= input.dim() &&
         input.sizes().slice(input.dim() - axes) == row && input.numel() > 0 &&
         (!weight.defined() ||
          (weight.scalar_type() == input.scalar_type() && weight.sizes() == row));
}

std::optional<Pair> aten_rms_norm(const Tensor& input, c10::IntArrayRef row,
                                  const std::optional<Tensor>& weight,
                                  std::optional<double> epsilon) {
  const Tensor gamma = weight.value_or(Tensor());
  if (!fits_kernel(input, row, gamma)) {
    return std::nullopt;
  }
  Tensors results = Rows(input, std::ssize(row), gamma)
                        .normalized(epsilon.value_or(std::numeric_limits<float>::epsilon()));
  return Pair(std::move(results[0]), std::move(results[1]));
}

Tensors gradients_by_formula(const Tensor& dy, const Tensor& input, c10::IntArrayRef row,
                             const Tensor& rstd, const Tensor& gamma) {
  std::vector<int64_t> axes(row.size());
  std::iota(axes.begin(), axes.end(), -std::ssize(row));
  const Tensor unit = input * rstd;
  const Tensor slope = gamma.defined() ? dy * gamma : dy;
  return {((slope - unit * (slope * unit).mean(axes, /*keepdim=*/true)) * rstd).to(input.dtype()),
          (dy * unit).sum_to_size(row)};
}

// The CPU has no kernel to decline to.
Pair aten_backward(const Tensor& dy, const Tensor& input, c10::IntArrayRef row, const Tensor& rstd,
                   const std::optional<Tensor>& weight, std::array<bool, 2> wanted) {
  const Tensor gamma = weight.value_or(Tensor());
  const bool fits = fits_kernel(input, row, gamma) && dy.sizes() == input.sizes() &&
                    dy.dtype() == input.dtype() && rstd.scalar_type() == c10::kFloat &&
                    rstd.numel() == input.numel() / c10::multiply_integers(row);
  Tensors results = fits ? Rows(input, std::ssize(row), gamma).gradients(dy, rstd)
                         : gradients_by_formula(dy, input, row, rstd, gamma);
  return {wanted[0] ? std::move(results[0]) : Tensor(),
          wanted[1] && gamma.defined() ? results[1].to(gamma.dtype()) : Tensor()};
}

const launch::Kernels kRmsNormKernels = {
    launch::on_host<aten_rms_norm>("aten::_fused_rms_norm"),
    launch::on_host<aten_backward>("aten::_fused_rms_norm_backward"),
};

}  // namespace
}  // namespace softnpu::ops::npu
