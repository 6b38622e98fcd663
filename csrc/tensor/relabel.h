// The same bytes under the other device's name: npu tensors as CPU ones, and back.
#pragma once

#include <ATen/core/Tensor.h>

#include "layout/format.h"

namespace softnpu::tensor {

// A CPU storage over a device storage's memory, which it keeps alive. That of a tiled one has its
// descriptor. If a CPU kernel grows it, it gets new memory and the two part.
c10::Storage host_storage(const c10::Storage& storage);

// A CPU tensor over an npu tensor's bytes, tiled if that is. A CPU tensor is returned as it is.
at::Tensor host_alias(const at::Tensor& tensor);

// Makes an npu tensor in `format` of a CPU kernel's result. Scratch that nothing else refers to
// and that is laid out as wanted changes hands without a copy.
at::Tensor adopt(const at::Tensor& result, c10::DeviceIndex device, layout::Format format);

}  // namespace softnpu::tensor
