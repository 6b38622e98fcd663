// The operators that torch_npu defines in the namespace npu::, as it registers them.
#pragma once

#include <span>

namespace softnpu::card {

enum class Derivative {
  kYes,
  kRaises,  // the backward pass raises
  kNo,      // the card's backward pass only warns, and its gradients are missing or wrong
};

enum class Exposure {
  kPublic,     // in torch_npu.__all__
  kAttribute,  // an attribute of torch_npu
  kHidden,     // only in torch.ops.npu
};

struct NpuSchema {
  Derivative derivative;
  Exposure exposure;
  const char* text;
};

std::span<const NpuSchema> npu_schemas();

}  // namespace softnpu::card
