// Dropout under the card's older name.
#include <ATen/ops/native_dropout.h>

#include "ops/declare/declaration.h"

namespace softnpu::ops::npu {
namespace {

Values dropout(const Call& call) {
  const Tensor& input = call.tensor("input");
  const double p = call.real("p");
  call.check(!input.is_cpu(), "input", "must be an NPU tensor, got one on ", input.device());
  call.check_dtype("input", kFloats);
  call.check(p >= 0 && p <= 1, "p", "must be from 0 to 1, got ", p);
  const auto [out, kept] = at::native_dropout(input, p, true);
  return {out, kept.to(c10::kByte)};
}

const Declarations kDropoutOperators = {
    {.name = "_npu_dropout", .composite = dropout, .modes = "the mask has a byte for each element"},
};

}  // namespace
}  // namespace softnpu::ops::npu
