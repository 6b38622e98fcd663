// Matrix products fused with a collective. As on the card, each is one task on the current stream.
#include <bit>

#include "hccl/exchanges.h"
#include "ops/declare/declaration.h"
#include "ops/npu/quant/quant_matmul.h"
#include "ops/npu/quant/quantization.h"

namespace softnpu::ops::npu {
namespace {

using hccl::Group;
using hccl::Kind;

constexpr ScalarType kOperands[] = {c10::kHalf, c10::kBFloat16, c10::kChar};

Tensor scale_of(const HostCall& call, Name argument) {
  return call.has(argument) ? scale_values(call.dense(argument)) : Tensor();
}

bool is_power_of_two_up_to(int64_t ranks, int64_t most) {
  return ranks <= most && std::has_single_bit(static_cast<uint64_t>(ranks));
}

void check_product(const Call& call, Name left, int64_t highest_rank) {
  call.check_dtype(left, kOperands);
  call.check_rank(left, 2, highest_rank);
  call.check_rank("x2", 2);
  const Tensor& right = call.tensor("x2");
  call.check_sizes("x2", {call.tensor(left).sym_size(-1), right.sym_size(1)});
  call.check_sizes("bias", {right.sym_size(1)});
  call.check(call.integer("comm_turn") == 0, "comm_turn", "must be 0");
  if (call.has("reduce_op")) {
    call.choice("reduce_op", {"sum"});
  }
  if (call.has("comm_mode")) {
    call.choice("comm_mode", {"ai_cpu", "aiv", "ccu"});
  }
}

// For all of x2, or for each of its columns.
void check_column_scale(const Call& call, Name argument) {
  if (call.has(argument) && call.tensor(argument).sym_numel() != 1) {
    const SymInt columns = call.tensor("x2").sym_size(1);
    call.check_sizes(argument,
                     call.tensor(argument).dim() == 2 ? Sizes{1, columns} : Sizes{columns});
  }
}

void check_absent(const Call& call, Names arguments, Name when) {
  for (const Name argument : arguments) {
    call.check(!call.has(argument), argument, "must be None ", when);
  }
}

// --- All-reduce ---

void check_antiquant(const Call& call) {
  const Tensor& weight = call.tensor("x2");
  const int64_t rows = call.integer("antiquant_group_size");
  call.check(call.has("antiquant_scale"), "antiquant_scale", "is needed if only x2 is int8");
  call.check_dtype("antiquant_scale", {call.tensor("x1").scalar_type()});
  call.check_like("antiquant_offset", call.tensor("antiquant_scale"));
  call.check(rows >= 0 && rows % 32 == 0, "antiquant_group_size", "must be a multiple of 32, got ",
             rows);
  if (rows == 0) {
    check_column_scale(call, "antiquant_scale");
  } else {
    call.check_sizes("antiquant_scale",
                     {(weight.sym_size(0) + rows - 1) / rows, weight.sym_size(1)});
  }
}

Shapes plan_all_reduce(const Call& call) {
  call.check_unused({"comm_quant_scale_1", "comm_quant_scale_2", "comm_quant_mode", "group_sizes",
                     "y_dtype", "x1_dtype", "x2_dtype", "dequant_scale_dtype",
                     "pertoken_scale_dtype"});
  check_product(call, "x1", 3);
  call.check_not_empty("x1");
  call.check_not_empty("x2");
  const Tensor& input = call.tensor("x1");
  const bool quantized = input.scalar_type() == c10::kChar;
  Shape result = like(input);
  result.sizes.back() = call.tensor("x2").sym_size(1);
  call.check_dtype("x2", {input.scalar_type(), c10::kChar});
  call.check_dtype("bias", {quantized ? c10::kInt : result.dtype});
  if (quantized) {
    call.check(call.has("dequant_scale"), "dequant_scale", "is needed if x1 is int8");
    call.check_dtype("dequant_scale", {c10::kLong, c10::kUInt64, c10::kBFloat16, c10::kFloat});
    check_column_scale(call, "dequant_scale");
    call.check_dtype("pertoken_scale", {c10::kFloat});
    call.check_sizes("pertoken_scale", {input.sym_numel() / input.sym_size(-1)});
    const bool brain = call.tensor("dequant_scale").scalar_type() == c10::kBFloat16;
    result.dtype = brain ? c10::kBFloat16 : c10::kHalf;
  } else {
    check_absent(call, {"dequant_scale", "pertoken_scale"}, "unless x1 is int8");
  }
  if (!quantized && call.tensor("x2").scalar_type() == c10::kChar) {
    check_antiquant(call);
  } else {
    check_absent(call, {"antiquant_scale", "antiquant_offset"}, "unless only x2 is int8");
  }
  call.check_dtype("x3", {result.dtype});
  call.check_sizes("x3", result.sizes);
  // A program may be traced before its group exists.
  call.limit("hcom", "should name a group of 1, 2, 4 or 8 ranks", [&] {
    return input.is_meta() || is_power_of_two_up_to(Group::with_hcom(call.text("hcom"))->size(), 8);
  });
  return {result};
}

Tensors all_reduce(const HostCall& call) {
  const std::shared_ptr<Group> group = Group::with_hcom(call.text("hcom"));
  const Tensor result = call.empty_result(0);
  run_linears({{.x = call.dense("x1").flatten(0, -2),
                .weight = call.tensor("x2"),
                .out = result.flatten(0, -2),
                .bias = call.tensor("bias"),
                .scale = scale_of(call, "dequant_scale"),
                .token_scale = call.tensor("pertoken_scale"),
                .weight_scale = call.dense("antiquant_scale"),
                .weight_offset = call.dense("antiquant_offset"),
                .group_size = call.integer("antiquant_group_size")}});
  if (call.has("x3")) {
    result.add_(call.dense("x3"));
  }
  hccl::perform(*group, {Kind::kAllReduce, {result}, {result}});
  return {result};
}

// --- All-gather and reduce-scatter ---

// The checks that the two share. It gives the dtype of the product.
ScalarType check_sharded(const Call& call) {
  check_product(call, "input", 2);
  const Tensor& input = call.tensor("input");
  call.check_dtype("x2", {input.scalar_type()});
  const int64_t ranks = call.integer("world_size");
  call.check(ranks > 0, "world_size", "must be above zero");
  call.limit("world_size", "should be 2, 4 or 8, or on a 910_93 also 16 or 32",
             [&] { return ranks > 1 && is_power_of_two_up_to(ranks, 32); });
  call.limit("x2", "should have 256 to 65534 rows",
             [&] { return 256 <= call.tensor("x2").size(0) && call.tensor("x2").size(0) < 65535; });
  if (input.scalar_type() != c10::kChar) {
    check_absent(call, {"x1_scale", "x2_scale"}, "unless the input is int8");
    call.check_dtype("bias", {input.scalar_type()});
    return input.scalar_type();
  }
  call.check(call.text_or("comm_mode", "") == "aiv", "comm_mode", "must be 'aiv' for int8");
  call.check(call.has("x2_scale"), "x2_scale", "is needed if the input is int8");
  check_absent(call, {"bias"}, "if the input is int8");
  call.check_dtype("x2_scale", {c10::kFloat, c10::kLong});
  call.check_sizes("x2_scale", {1, call.tensor("x2").sym_size(1)});
  call.check_dtype("x1_scale", {c10::kFloat});
  call.check_sizes("x1_scale", {input.sym_size(0), 1});
  const ScalarType asked = call.dtype_or("output_dtype", c10::kBFloat16);
  call.check(asked == c10::kHalf || asked == c10::kBFloat16, "output_dtype",
             "must be float16 or bfloat16, got ", asked);
  return call.tensor("x2_scale").scalar_type() == c10::kLong ? c10::kHalf : asked;
}

std::shared_ptr<Group> group_of_world_size(const HostCall& call) {
  std::shared_ptr<Group> group = Group::with_hcom(call.text("hcom"));
  const int size = group->size();
  call.check(call.integer("world_size") == size, "world_size", "must be the group's size, ", size,
             ", got ", call.integer("world_size"));
  call.limit_on_values(!call.has("bias") || !call.dense("bias").any().item<bool>(), "bias",
                       "should be zero");
  return group;
}

Tensor scaled_product(const HostCall& call, const Tensor& left, const Tensor& row_scales,
                      const Tensor& out) {
  run_linears({{.x = left,
                .weight = call.tensor("x2"),
                .out = out,
                .bias = call.tensor("bias"),
                .scale = scale_of(call, "x2_scale"),
                .token_scale = row_scales}});
  return out;
}

Shapes plan_all_gather(const Call& call) {
  const ScalarType dtype = check_sharded(call);
  call.check(call.integer("gather_index") == 0, "gather_index", "must be 0");
  const Tensor& input = call.tensor("input");
  const SymInt rows = input.sym_size(0) * call.integer("world_size");
  return {{{rows, call.tensor("x2").sym_size(1)}, dtype},
          {call.flag("gather_output") ? Sizes{rows, input.sym_size(1)} : Sizes{SymInt(0)},
           input.scalar_type()}};
}

Tensors all_gather(const HostCall& call) {
  const std::shared_ptr<Group> group = group_of_world_size(call);
  hccl::Collective gather{Kind::kAllGather};
  for (const Name argument : {"input", "x1_scale"}) {
    if (const Tensor part = call.dense(argument); part.defined()) {
      gather.inputs.push_back(part);
      gather.outputs.push_back(part.new_empty({part.size(0) * group->size(), part.size(1)}));
      gather.output_counts.insert(gather.output_counts.end(), group->size(), part.numel());
    }
  }
  hccl::perform(*group, gather);
  const Tensor& whole = gather.outputs[0];
  return {scaled_product(call, whole, call.has("x1_scale") ? gather.outputs[1] : Tensor(),
                         call.empty_result(0)),
          call.flag("gather_output") ? whole : call.empty_result(1)};
}

Shapes plan_reduce_scatter(const Call& call) {
  const ScalarType dtype = check_sharded(call);
  const SymInt rows = call.tensor("input").sym_size(0);
  const int64_t ranks = call.integer("world_size");
  call.check(rows % ranks == 0, "input", "must have rows that divide among ", ranks, " ranks, got ",
             rows);
  return {{{rows / ranks, call.tensor("x2").sym_size(1)}, dtype}};
}

Tensors reduce_scatter(const HostCall& call) {
  const std::shared_ptr<Group> group = group_of_world_size(call);
  const Tensor result = call.empty_result(0);
  const Tensor terms =
      scaled_product(call, call.tensor("input"), call.dense("x1_scale"),
                     result.new_empty({result.size(0) * group->size(), result.size(1)}));
  hccl::perform(*group, {.kind = Kind::kReduceScatter,
                         .inputs = {terms},
                         .outputs = {result},
                         .input_counts = std::vector(group->size(), result.numel())});
  return {result};
}

constexpr Name kShardedModes = "float16 and bfloat16; int8 with `x1_scale` and `x2_scale`";

const Declarations kCommunicationOperators = {
    {.name = "npu_mm_all_reduce_base",
     .plan = plan_all_reduce,
     .compute = all_reduce,
     .tiles = launch::Tiles::kKept,
     .modes = "float16 and bfloat16; int8 weights by tensor, column or group; int8 with "
              "`dequant_scale` and `pertoken_scale`",
     .missing = "quantized communication, and Ascend950's dtypes"},
    {.name = "npu_all_gather_base_mm",
     .plan = plan_all_gather,
     .compute = all_gather,
     .tiles = launch::Tiles::kKept,
     .modes = kShardedModes},
    {.name = "npu_mm_reduce_scatter_base",
     .plan = plan_reduce_scatter,
     .compute = reduce_scatter,
     .tiles = launch::Tiles::kKept,
     .modes = kShardedModes},
};

}  // namespace
}  // namespace softnpu::ops::npu
