// The CPU's max pooling takes one element at a time unless the channels come last, and the card has
// no such layout.
#include "kernels/conv/pooling.h"

#include "compat/tensor.h"
#include "launch/kernel.h"
#include "ops/elements.h"
#include "runtime/context.h"

namespace softnpu::ops {
namespace {

using at::Tensor;
using c10::IntArrayRef;

constexpr int64_t kLargestPoolingStep = 1024;

// Whatever is unusual, wrong arguments included, is left to the CPU.
std::optional<kernels::Window> pooling_window(int64_t in, size_t axis, IntArrayRef taps,
                                              IntArrayRef stride, IntArrayRef padding,
                                              IntArrayRef dilation) {
  const auto along = [&](IntArrayRef values) -> int64_t {
    return values.empty() || values.size() > 2 ? -1 : values[axis % values.size()];
  };
  kernels::Window w{in, 0, along(taps), along(stride.empty() ? taps : stride), along(padding), 1};
  if (along(dilation) != 1 || w.taps < 1 || w.taps > kLargestPoolingStep || w.stride < 1 ||
      w.stride > kLargestPoolingStep || w.padding < 0 || w.padding > w.taps / 2 ||
      in + 2 * w.padding < w.taps) {
    return std::nullopt;
  }
  w.out = (in + 2 * w.padding - w.taps) / w.stride + 1;
  return w;
}

std::optional<std::tuple<Tensor, Tensor>> max_pool2d(const Tensor& self, IntArrayRef taps,
                                                     IntArrayRef stride, IntArrayRef padding,
                                                     IntArrayRef dilation, bool ceil_mode) {
  const std::optional<kernels::Element> type = floating_element(self.scalar_type());
  if (!type || ceil_mode || self.dim() < 3 || self.dim() > 4 || self.numel() == 0 ||
      !self.is_contiguous() || self.is_neg() || self.size(-2) * self.size(-1) > INT32_MAX / 2) {
    return std::nullopt;
  }
  const auto y = pooling_window(self.size(-2), 0, taps, stride, padding, dilation);
  const auto x = pooling_window(self.size(-1), 1, taps, stride, padding, dilation);
  if (!y || !x || x->stride > 2 || x->out < 4) {
    return std::nullopt;
  }
  c10::DimVector sizes(self.sizes());
  sizes[sizes.size() - 2] = y->out;
  sizes.back() = x->out;
  const Tensor out = compat::empty_cpu(sizes, self.scalar_type());
  const Tensor indices = compat::empty_cpu(sizes, c10::kLong);
  kernels::pool({*type, self.numel() / (y->in * x->in), *y, *x, self.const_data_ptr(),
                 out.mutable_data_ptr(), indices.mutable_data_ptr<int64_t>()},
                runtime::cores());
  return std::tuple(out, indices);
}

const launch::Kernels kPoolingKernels = {
    launch::on_host<max_pool2d>("aten::max_pool2d_with_indices")};

}  // namespace
}  // namespace softnpu::ops
