// The commonest small calls: arithmetic on contiguous tensors of one shape and floating dtype, or
// on one and a number. They skip relabelling and PyTorch's iterator, and round once.
#include "ops/aten/pointwise.h"

#include "compat/tensor.h"
#include "kernels/elementwise/pointwise.h"
#include "launch/kernel.h"
#include "ops/elements.h"
#include "runtime/context.h"
#include "tensor/tensors.h"

namespace softnpu::ops {
namespace {

using at::Tensor;
using kernels::Binary;
using kernels::Unary;
using Result = std::optional<Tensor>;

enum class Into { kNew, kSelf };

std::optional<float> python_number(const Tensor& tensor) {
  if (compat::is_wrapped_number(tensor) && tensor.is_cpu()) {
    if (tensor.scalar_type() == c10::kDouble) {
      return static_cast<float>(*tensor.const_data_ptr<double>());
    }
    if (tensor.scalar_type() == c10::kLong) {
      return static_cast<float>(*tensor.const_data_ptr<int64_t>());
    }
  }
  return std::nullopt;
}

float rounded_to(c10::ScalarType dtype, float value) {
  if (dtype == c10::kHalf) {
    return c10::Half(value);
  }
  return dtype == c10::kBFloat16 ? static_cast<float>(c10::BFloat16(value)) : value;
}

Result arithmetic(Binary op, Into into, const Tensor& self, const Tensor& other, float alpha = 1) {
  const std::optional<kernels::Element> type = flat_element(self);
  if (!type || self.is_cpu()) {
    return std::nullopt;
  }
  kernels::Arithmetic work{op,      *type, self.numel(), nullptr, self.const_data_ptr(),
                           nullptr, 0,     alpha};
  if (const std::optional<float> number = python_number(other)) {
    // The CPU rounds a summand to the tensor's dtype first, but not a factor.
    work.scalar = op == Binary::kAdd ? rounded_to(self.scalar_type(), *number) : *number;
  } else if (!other.is_cpu() && flat_element(other) == type && other.sizes() == self.sizes()) {
    work.right = other.const_data_ptr();
  } else {
    return std::nullopt;
  }
  if (into == Into::kSelf && work.right != work.left && self.is_alias_of(other)) {
    return std::nullopt;
  }
  Tensor out = into == Into::kSelf
                   ? self
                   : tensor::empty_on(self.device().index(), self.sizes(), self.dtype());
  work.out = out.mutable_data_ptr();
  kernels::compute(work, runtime::cores());
  return out;
}

template <Into kInto, int kSign>
Result add(const Tensor& self, const Tensor& other, const c10::Scalar& alpha) {
  if (alpha.isComplex() || alpha.isBoolean() ||
      std::abs(alpha.toDouble()) > std::numeric_limits<float>::max()) {
    return std::nullopt;
  }
  const auto factor = static_cast<float>(kSign * alpha.toDouble());
  // With a narrow dtype or a number, the CPU may round the product too.
  if ((self.scalar_type() != c10::kFloat || other.is_cpu()) && std::abs(factor) != 1) {
    return std::nullopt;
  }
  return arithmetic(Binary::kAdd, kInto, self, other, factor);
}

template <Binary kOp, Into kInto>
Result scale(const Tensor& self, const Tensor& other) {
  return arithmetic(kOp, kInto, self, other);
}

Result apply(Unary op, const Tensor& self) {
  const std::optional<kernels::Element> type = flat_element(self);
  if (!type || self.is_cpu()) {
    return std::nullopt;
  }
  Tensor out = tensor::empty_on(self.device().index(), self.sizes(), self.dtype());
  kernels::compute(
      kernels::Function{op, *type, self.numel(), out.mutable_data_ptr(), self.const_data_ptr()},
      runtime::cores());
  return out;
}

// The squares of norms and the cube in GELU, for which the CPU calls pow() in float16.
Result power(const Tensor& self, const c10::Scalar& exponent) {
  if (exponent.isComplex() || exponent.isBoolean() || !(exponent.equal(2) || exponent.equal(3))) {
    return std::nullopt;
  }
  return apply(exponent.equal(2) ? Unary::kSquare : Unary::kCube, self);
}

Result tanh(const Tensor& self) { return apply(Unary::kTanh, self); }

const launch::Kernels kPointwiseKernels = {
    launch::on_device<power>("aten::pow.Tensor_Scalar"),
    launch::on_device<tanh>("aten::tanh"),
    launch::on_device<add<Into::kNew, 1>>("aten::add.Tensor"),
    launch::on_device<add<Into::kSelf, 1>>("aten::add_.Tensor"),
    launch::on_device<add<Into::kNew, -1>>("aten::sub.Tensor"),
    launch::on_device<add<Into::kSelf, -1>>("aten::sub_.Tensor"),
    launch::on_device<scale<Binary::kMultiply, Into::kNew>>("aten::mul.Tensor"),
    launch::on_device<scale<Binary::kMultiply, Into::kSelf>>("aten::mul_.Tensor"),
    launch::on_device<scale<Binary::kDivide, Into::kNew>>("aten::div.Tensor"),
    launch::on_device<scale<Binary::kDivide, Into::kSelf>>("aten::div_.Tensor"),
};

}  // namespace

std::optional<kernels::Element> flat_element(const Tensor& tensor) {
  if (!tensor.is_contiguous() || tensor.is_neg() || compat::is_zero_tensor(tensor) ||
      tensor::is_tiled(tensor)) {
    return std::nullopt;
  }
  return floating_element(tensor.scalar_type());
}

bool convert_flat(const Tensor& to, const Tensor& from) {
  const std::optional<kernels::Element> to_type = flat_element(to);
  const std::optional<kernels::Element> from_type = flat_element(from);
  if (!to_type || !from_type) {
    return false;
  }
  tensor::check_in_storage("copy_", to);
  tensor::check_in_storage("copy_", from);
  kernels::cast({to.numel(), *to_type, to.mutable_data_ptr(), *from_type, from.const_data_ptr()},
                runtime::cores());
  return true;
}

}  // namespace softnpu::ops
