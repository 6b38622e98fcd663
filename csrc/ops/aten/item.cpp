// Tensor.item(), which control flow calls at every step.
#include <c10/util/Load.h>

#include "launch/kernel.h"
#include "tensor/tensors.h"

namespace softnpu::ops {
namespace {

std::optional<c10::Scalar> item(const at::Tensor& self) {
  if (self.numel() != 1 || self.is_neg() || tensor::is_tiled(self)) {
    return std::nullopt;
  }
  const void* element = self.const_data_ptr();
  switch (self.scalar_type()) {
    case c10::kFloat:
      return c10::load<float>(element);
    case c10::kLong:
      return c10::load<int64_t>(element);
    case c10::kBool:
      return c10::load<bool>(element);
    default:
      return std::nullopt;
  }
}

const launch::Kernels kItemKernels = {launch::on_device<item>("aten::_local_scalar_dense")};

}  // namespace
}  // namespace softnpu::ops
