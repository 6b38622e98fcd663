// Choosing each token's experts.
#include <ATen/TensorOperators.h>
#include <cmath>
#include "ops/declare/declaration.h"
#include "ops/npu/moe/permute.h"
#include "ops/npu/quant/quantization.h"
#include "runtime/context.h"
#include "runtime/errors.h"
#include "runtime/violation.h"

namespace softnpu::ops::npu {
namespace {

// Along the last axis, in falling order. Unlike topk, it gives a tie to the lower index.
Tensor best_of(const Tensor& scores, int64_t count) {
  return scores.argsort(/*stable=*/true, -1, /*descending=*/true).narrow(-1, 0, count);
}

Shapes plan_softmax_gate(const Call& call) {
  const Tensor& x = call.tensor("x");
  call.check_dtype("x", kFloats);
  call.check_rank("x", 2, 3);
  Sizes sizes = shape_of_row_scales(sizes_of(x)).sizes;
  call.check_dtype("finished", c10::kBool);
  call.check_sizes("finished", sizes);
  sizes.emplace_back(call.count_up_to("k", x.sym_size(-1)));
  call.limit("k", "is above 1024", [&] { return call.integer("k") <= 1024; });
  return {{sizes, x.scalar_type()}, {sizes, c10::kInt}, {sizes, c10::kInt}};
}

Tensors softmax_gate(const HostCall& call) {
  const Tensor scores = call.wide("x").flatten(0, -2).softmax(1);
  const int64_t tokens = scores.size(0);
  const int64_t k = call.integer("k");
  Tensor ids = best_of(scores, k);
  const Tensor weights = scores.gather(1, ids);
  if (call.has("finished")) {
    ids = ids.masked_fill(call.tensor("finished").reshape({tokens, 1}), scores.size(1));
  }
  return {weights, ids, repeated_range(k * tokens).view({k, tokens}).t()};
}

bool gates_by_sigmoid(const Call& call) {
  call.check_unused({"renorm"});
  return call.option_up_to("norm_type", 1) == 1;
}

Shapes plan_gate(const Call& call) {
  const Tensor& x = call.tensor("x");
  gates_by_sigmoid(call);
  call.check_dtype("x", kFloats);
  call.check_rank("x", 2);
  const SymInt tokens = x.sym_size(0);
  const SymInt experts = x.sym_size(1);
  call.check_dtype("bias", x.scalar_type());
  call.check_sizes("bias", {experts});
  call.limit("x", "has over 2048 experts", [&] { return experts <= 2048; });
  const int64_t groups = call.count_up_to("group_count", experts);
  call.check(experts % groups == 0, "group_count", "must divide the ", experts, " experts, got ",
             groups);
  const SymInt group_size = experts / groups;
  call.limit("group_count", "leaves under 3 experts in a group",
             [&] { return groups == 1 || group_size > 2; });
  call.check(call.option_up_to("group_select_mode", 1) == 0 || groups == 1 || group_size > 1,
             "group_select_mode", "can be 1 only with two or more experts in a group");
  const int64_t k = call.count_up_to("k", group_size * call.count_up_to("k_group", groups));
  call.check(call.has("input_ids") == call.has("tid2eid"), "input_ids",
             "and tid2eid must come together");
  if (call.has("input_ids")) {
    call.check_dtype("input_ids", kIndices);
    call.check_dtype("tid2eid", kIndices);
    call.check_rank("tid2eid", 2);
    call.check_sizes("input_ids", {tokens});
    call.check_sizes("tid2eid", {call.tensor("tid2eid").sym_size(0), k});
  }
  return {{{tokens, k}, x.scalar_type()}, {{tokens, k}, c10::kInt}, like(x, c10::kFloat)};
}

Tensor chosen_experts(const HostCall& call, const Tensor& scores) {
  if (call.has("input_ids")) {
    call.check_range("input_ids", 0, call.tensor("tid2eid").size(0) - 1);
    call.check_range("tid2eid", 0, scores.size(1) - 1);
    return call.tensor("tid2eid").index_select(0, call.tensor("input_ids")).to(c10::kLong);
  }
  Tensor biased = call.has("bias") ? scores + call.wide("bias") : scores;
  if (const int64_t groups = call.integer("group_count"); groups > 1) {
    const Tensor members = biased.unflatten(1, {groups, -1});
    const Tensor merits = std::get<0>(members.topk(call.integer("group_select_mode") + 1)).sum(2);
    const Tensor losers = merits.new_ones(merits.sizes(), c10::kBool)
                              .scatter_(1, best_of(merits, call.integer("k_group")), false);
    biased = members.masked_fill(losers.unsqueeze(2), -INFINITY).flatten(1);
  }
  return best_of(biased, call.integer("k"));
}

Tensor gate_scores(const Call& call) {
  const Tensor x = call.tensor("x").to(c10::kFloat);
  return gates_by_sigmoid(call) ? x.sigmoid() : x.softmax(1);
}

Tensors gate(const HostCall& call) {
  const Tensor scores = gate_scores(call);
  const Tensor ids = chosen_experts(call, scores);
  const Tensor weights = scores.gather(1, ids);
  if (gates_by_sigmoid(call)) {
    weights.div_(weights.sum(1, /*keepdim=*/true) + call.real("eps"));
  }
  return {weights.mul_(call.real("routed_scaling_factor")), ids,
          call.flag("out_flag") ? scores : Tensor()};
}

Gradients gate_gradients(const SavedCall& call) {
  if (!call.flag("out_flag")) {
    runtime::violation(
        "wrong-card-gradient", {call.name()},
        "the card's backward reads the third result, which is valid only with out_flag=True");
  }
  return {
      {"x", call.invoke("npu::npu_moe_gating_top_k_backward", {{"x_norm", gate_scores(call)},
                                                               {"grad_y", call.gradient()},
                                                               {"expertIdx", call.result(1)}})[0]},
      {"bias", {}}};  // it only chooses the experts
}

Shapes plan_gate_backward(const Call& call) {
  const Tensor& gradient = call.tensor("grad_y");
  gates_by_sigmoid(call);
  call.check_dtype("x_norm", c10::kFloat);
  call.check_rank("x_norm", 2);
  call.check_dtype("grad_y", kFloats);
  call.check_rank("grad_y", 2);
  call.check_sizes("grad_y", {call.tensor("x_norm").sym_size(0), gradient.sym_size(1)});
  call.check_dtype("expertIdx", kIndices);
  call.check_sizes("expertIdx", gradient.sym_sizes());
  return {like(call.tensor("x_norm"), gradient.scalar_type())};
}

Tensors gate_backward(const HostCall& call) {
  const Tensor& scores = call.tensor("x_norm");
  call.check_range("expertIdx", 0, scores.size(1) - 1);
  const Tensor ids = call.tensor("expertIdx").to(c10::kLong);
  const Tensor chosen = scores.gather(1, ids);
  const Tensor gradient = call.wide("grad_y") * call.real("routed_scaling_factor");
  const Tensor dot = (gradient * chosen).sum(1, /*keepdim=*/true);
  const auto spread = [&](const Tensor& values) {
    return scores.new_zeros(scores.sizes()).scatter_add_(1, ids, values);
  };
  if (!gates_by_sigmoid(call)) {
    return {scores * (spread(gradient) - dot)};
  }
  const Tensor total = chosen.sum(1, /*keepdim=*/true) + call.real("eps");
  return {spread((gradient - dot / total) / total) * scores * scores.neg().add_(1)};
}

const Declarations kGatingOperators = {
    {.name = "npu_moe_gating_top_k_softmax",
     .plan = plan_softmax_gate,
     .compute = softmax_gate,
     .modes = "with or without `finished`"},
    {.name = "npu_moe_gating_top_k",
     .plan = plan_gate,
     .compute = gate,
     .backward = gate_gradients,
     .saves = {"x"},
     .saves_results = {1},
     .modes = "softmax, sigmoid; both kinds of group selection; experts from a table; the scores "
              "only with `out_flag`",
     .missing = "`renorm`"},
    {.name = "npu_moe_gating_top_k_backward",
     .plan = plan_gate_backward,
     .compute = gate_backward,
     .missing = "`renorm`"},
};

}  // namespace
}  // namespace softnpu::ops::npu
