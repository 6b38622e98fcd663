#include "tensor/convert_format.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "compat/dispatch.h"
#include "tensor/tensors.h"

namespace softnpu::tensor {

at::Tensor convert_format(const at::Tensor& input, int64_t format, int64_t c0) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("softnpu::convert_format", "")
                             .typed<decltype(convert_format)>();
  return op.call(input, format, c0);
}

at::Tensor in_base_format(const at::Tensor& tiled) {
  const layout::Buffer buffer = buffer_of(tiled);
  const layout::Format base = layout::fit(layout::base_of(buffer.format), buffer.base_sizes);
  const compat::ExcludedKeys no_autograd(c10::autograd_dispatch_keyset);
  return convert_format(tiled, static_cast<int64_t>(base), 0);
}

}  // namespace softnpu::tensor
