// Dropout takes no generator, so the CPU's kernel would draw from the CPU's.
#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>

#include "kernels/elementwise/pointwise.h"
#include "launch/kernel.h"
#include "ops/elements.h"
#include "runtime/allocator.h"
#include "runtime/context.h"
#include "runtime/generator.h"
#include "tensor/tensors.h"

namespace softnpu::ops {
namespace {

using at::Tensor;

Tensor masked(const Tensor& input, kernels::Element type, const Tensor& kept, double scale,
              const kernels::MaskSource* source) {
  const Tensor values = tensor::row_major(input);
  Tensor out = at::empty(input.sizes(), input.options());
  kernels::mask({type, input.numel(), out.mutable_data_ptr(), values.const_data_ptr(),
                 static_cast<uint8_t*>(kept.mutable_data_ptr()), static_cast<float>(scale)},
                source, runtime::cores());
  return out;
}

Tensor masked_scale(const Tensor& input, const Tensor& kept, double scale) {
  const std::optional<kernels::Element> type = floating_element(input.scalar_type());
  if (type && kept.scalar_type() == at::kBool && kept.sizes() == input.sizes()) {
    return masked(input, *type, tensor::row_major(kept), scale, nullptr);
  }
  return input.mul(kept).mul(scale);
}

std::tuple<Tensor, Tensor> dropout(const Tensor& input, double p, std::optional<bool> train) {
  TORCH_CHECK(p >= 0 && p <= 1, "dropout probability has to be between 0 and 1, but got ", p);
  if (train == false) {
    return {input.clone(), at::ones(input.sizes(), at::kBool)};
  }
  const runtime::Draw draw = runtime::next_draw(std::nullopt, runtime::ScratchScope::device());
  const double scale = p == 1 ? 0 : 1 / (1 - p);
  Tensor kept = at::empty(input.sizes(), at::kBool);
  if (const std::optional<kernels::Element> type = floating_element(input.scalar_type());
      type && p < 1) {
    const kernels::MaskSource source{draw.seed, draw.offset, p};
    return {masked(input, *type, kept, scale, &source), kept};
  }
  kept.bernoulli_(1 - p, runtime::host_generator(draw));
  return {input.mul(kept).mul_(scale), kept};
}

const launch::Kernels kDropoutKernels = {
    launch::on_host<dropout>("aten::native_dropout"),
    launch::on_host<masked_scale>("aten::native_dropout_backward"),
    launch::on_host<masked_scale>("aten::_masked_scale"),
};

}  // namespace
}  // namespace softnpu::ops
