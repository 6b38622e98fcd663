// Choosing the next token.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <limits>
#include "ops/declare/declaration.h"

namespace softnpu::ops::npu {
namespace {

constexpr double kDroppedLogit = -std::numeric_limits<double>::infinity();

Shapes plan_top_k_top_p(const Call& call) {
  const Tensor& logits = call.tensor("logits");
  call.check_dtype("logits", kFloats);
  call.check_rank("logits", 2);
  call.check_not_empty("logits");
  call.check_dtype("p", logits.scalar_type());
  call.check_sizes("p", {logits.sym_size(0)});
  call.check_dtype("k", c10::kInt);
  call.check_sizes("k", {logits.sym_size(0)});
  return {like(logits)};
}

Tensors top_k_top_p(const HostCall& call) {
  const int64_t vocabulary = call.tensor("logits").size(1);
  call.check_range("k", 1, vocabulary);
  const auto [rising, order] = call.wide("logits").sort(/*stable=*/true, 1, /*descending=*/false);
  if (call.has("k")) {
    const Tensor k = call.tensor("k").to(c10::kLong).unsqueeze(1);
    call.limit_on_values(k.max().item().toLong() <= 1024, "k", "is above 1024");
    rising.masked_fill_(rising.lt(rising.gather(1, k.neg().add_(vocabulary))), kDroppedLogit);
  }
  if (call.has("p")) {
    const Tensor dropped =
        rising.softmax(1).cumsum(1).le(call.wide("p").neg().add_(1).unsqueeze(1));
    dropped.select(1, -1).fill_(false);
    rising.masked_fill_(dropped, kDroppedLogit);
  }
  return {at::empty_like(rising).scatter_(1, order, rising)};
}

const Declarations kSamplingOperators = {
    {.name = "npu_top_k_top_p",
     .plan = plan_top_k_top_p,
     .compute = top_k_top_p,
     .modes = "`k`, `p` or both"},
};

}  // namespace
}  // namespace softnpu::ops::npu
