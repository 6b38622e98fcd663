#pragma once

#include <ATen/core/Tensor.h>

namespace softnpu::ops {

void check_on_npu(const char* op, const char* argument, const at::Tensor& tensor);

// False for a fake or traced tensor, which has no descriptor and counts as ND.
bool has_device_memory(const at::Tensor& tensor);

}  // namespace softnpu::ops
