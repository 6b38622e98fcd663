// index_add_ of a few slices into a large 16-bit tensor. The sums are in float32, and launch would
// convert the whole tensor for them.

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_unique.h>

#include "bridge/kernel.h"
#include "ops/matrices.h"

namespace softnpu::ops {
namespace {

using at::Tensor;

// Below this, converting all of it costs less than finding the slices.
constexpr int64_t kLeastElements = 1 << 16;

std::optional<Tensor> index_add_(Tensor& self, int64_t dim, const Tensor& index,
                                 const Tensor& source, const c10::Scalar& alpha) {
  if (!is_half(self.scalar_type()) || source.dtype() != self.dtype() ||
      self.numel() < kLeastElements || source.numel() * 4 > self.numel() || index.dim() != 1 ||
      (index.scalar_type() != c10::kLong && index.scalar_type() != c10::kInt)) {
    return std::nullopt;
  }
  c10::DimVector sizes(self.sizes());
  sizes[c10::maybe_wrap_dim(dim, self.dim())] = index.numel();
  if (source.sizes() != c10::IntArrayRef(sizes)) {
    return std::nullopt;
  }
  at::assert_no_internal_overlap(self);
  at::assert_no_overlap(self, source);
  const auto [slices, places] = at::_unique(index.to(c10::kLong), true, /*return_inverse=*/true);
  const Tensor sums = self.index_select(dim, slices).to(c10::kFloat);
  sums.index_add_(dim, places, source.to(c10::kFloat), alpha);
  return self.index_copy_(dim, slices, sums.to(self.dtype()));
}

const bridge::Kernels kKernels = {bridge::on_host<index_add_>("aten::index_add_")};

}  // namespace
}  // namespace softnpu::ops
