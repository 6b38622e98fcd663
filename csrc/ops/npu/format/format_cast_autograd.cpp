// A format cast changes no value, so its gradient passes through. Autograd's header is slow to
// compile, hence a file of its own.
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "tensor/convert_format.h"

namespace softnpu::ops {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct FormatCast : torch::autograd::Function<FormatCast> {
  static at::Tensor forward(AutogradContext* /*context*/, const at::Tensor& input, int64_t format,
                            int64_t c0) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return tensor::convert_format(input, format, c0);
  }

  static variable_list backward(AutogradContext* /*context*/, variable_list gradients) {
    gradients.resize(3);
    return gradients;
  }
};

at::Tensor convert_format_with_gradient(const at::Tensor& input, int64_t format, int64_t c0) {
  return FormatCast::apply(input, format, c0);
}

}  // namespace

TORCH_LIBRARY_IMPL(softnpu, Autograd, m) {
  m.impl("convert_format", TORCH_FN(convert_format_with_gradient));
}

}  // namespace softnpu::ops
