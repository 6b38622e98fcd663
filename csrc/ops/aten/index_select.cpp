// index_select along the last dimension, where the CPU calls memcpy for each element of any dtype
// but float32.

#include <algorithm>
#include <span>

#include "compat/parallel.h"
#include "compat/tensor.h"
#include "launch/kernel.h"

namespace softnpu::ops {
namespace {

using at::Tensor;

constexpr int64_t kElementsPerThread = 16384;

template <class Item>
void select_columns(const Tensor& out, const Tensor& self, std::span<const int64_t> columns) {
  auto* to = static_cast<Item*>(out.mutable_data_ptr());
  const auto* from = static_cast<const Item*>(self.const_data_ptr());
  const int64_t width = self.size(-1);
  const int64_t count = std::ssize(columns);
  at::parallel_for(
      0, self.numel() / width, kElementsPerThread / count + 1, [=](int64_t first, int64_t last) {
        for (int64_t row = first; row < last; ++row) {
          std::ranges::transform(columns, to + row * count,
                                 [=](int64_t column) { return from[row * width + column]; });
        }
      });
}

std::optional<Tensor> index_select(const Tensor& self, int64_t dim, const Tensor& index) {
  if (self.dim() < 2 || (dim != -1 && dim != self.dim() - 1) || self.numel() == 0 ||
      !self.is_contiguous() || self.is_neg() || (self.itemsize() != 2 && self.itemsize() != 4) ||
      self.is_complex() || index.dim() != 1 || index.numel() == 0 || !index.is_contiguous() ||
      index.scalar_type() != c10::kLong) {
    return std::nullopt;
  }
  const std::span columns(index.const_data_ptr<int64_t>(), index.numel());
  if (const auto [least, most] = std::ranges::minmax(columns); least < 0 || most >= self.size(-1)) {
    return std::nullopt;
  }
  c10::DimVector sizes(self.sizes());
  sizes.back() = index.numel();
  Tensor out = compat::empty_cpu(sizes, self.scalar_type());
  (self.itemsize() == 2 ? select_columns<uint16_t> : select_columns<uint32_t>)(out, self, columns);
  return out;
}

const launch::Kernels kIndexSelectKernels = {launch::on_host<index_select>("aten::index_select")};

}  // namespace
}  // namespace softnpu::ops
