// Grouped products fused with what follows them in a layer of experts.
#include <ATen/TensorOperators.h>

#include "ops/declare/declaration.h"
#include "ops/npu/moe/grouped_matmul.h"
#include "ops/npu/moe/permute.h"
#include "ops/npu/quant/quantization.h"
#include "tensor/tensors.h"

namespace softnpu::ops::npu {
namespace {

constexpr int64_t kTileRows = 16;

// The one tensor of an argument, which may be a list.
Tensor only(const Call& call, Name argument) {
  const Tensors list = call.tensors(argument);
  call.check(list.size() == 1, argument, "must be one tensor, got ", list.size());
  return list[0];
}

// [experts, k, n]. Callers also spell a weight with its tiles' sizes, [experts, n1, k1, 16, n0].
Sizes expert_sizes(const Call& call, Name argument) {
  const Tensor weight = only(call, argument);
  if (weight.dim() == 5 && weight.sym_size(3) == kTileRows) {
    return {weight.sym_size(0), weight.sym_size(2) * kTileRows,
            weight.sym_size(1) * weight.sym_size(4)};
  }
  call.check_rank(argument, 3);
  return sizes_of(weight);
}

Tensor expert_weights(const HostCall& call, Name argument) {
  Tensor weight = only(call, argument);
  if (weight.dim() == 3) {
    return weight;
  }
  const std::vector<int64_t> sizes{weight.size(0), weight.size(2) * kTileRows,
                                   weight.size(1) * weight.size(4)};
  // A view of a tiled tensor only renames its sizes. A plain one holds the tiles as its values.
  if (tensor::is_tiled(weight)) {
    call.check(weight.is_contiguous(), argument, "must be contiguous when it has 5 dimensions");
    return weight.view(sizes);
  }
  return weight.permute({0, 2, 3, 1, 4}).reshape(sizes);
}

Grouping grouping_of(const Call& call, Grouping absent) {
  return static_cast<Grouping>(
      call.option_up_to("group_list_type", 1, static_cast<int64_t>(absent)));
}

// For an int8 x by int8 experts. Gives [experts, k, n].
Sizes check_int8_experts(const Call& call, Name weight, Name token_scale) {
  const Tensor& x = call.tensor("x");
  call.check_dtype("x", c10::kChar);
  call.check_rank("x", 2);
  Sizes sizes = expert_sizes(call, weight);
  if (only(call, weight).scalar_type() == c10::kInt) {
    call.not_built("an int4 weight");
  }
  call.check_dtype(weight, c10::kChar);
  call.check(sizes[1] == x.sym_size(1), weight, "must have a depth of ", x.sym_size(1), ", got ",
             sizes[1]);
  call.check_dtype(token_scale, c10::kFloat);
  call.check_sizes(token_scale, {x.sym_size(0)});
  check_group_list(call, sizes[0], grouping_of(call, Grouping::kEnds));
  check_tiled_experts(call, only(call, weight));
  return sizes;
}

// In float32, with zeros in the rows that no group has.
Tensor int8_products(const HostCall& call, const Tensor& weight, const Tensor& scale,
                     Name token_scale, const Groups& groups) {
  const Tensor& x = call.tensor("x");
  Tensor y = x.new_empty({x.size(0), weight.size(2)}, c10::kFloat);
  run_by_group({.x = x,
                .weight = weight,
                .out = y,
                .scale = scale_values(scale),
                .token_scale = call.tensor(token_scale)},
               groups);
  return y;
}

Shapes plan_any_swiglu(const Call& call) {
  const Sizes sizes = check_int8_experts(call, "weight", "x_scale");
  call.check(sizes[2] % 2 == 0, "weight", "needs an even number of columns, got ", sizes[2]);
  call.limit("weight", "has over 10240 columns", [&] { return sizes[2] <= 10240; });
  only(call, "weight_scale");
  call.check_dtype("weight_scale", kFloats);
  call.check_sizes("weight_scale", {sizes[0], sizes[2]});
  const SymInt rows = call.tensor("x").sym_size(0);
  return {{{rows, sizes[2] / 2}, c10::kChar}, {{rows}, c10::kFloat}};
}

Shapes plan_swiglu(const Call& call) {
  call.check_unused({"bias", "offset"});
  Shapes shapes = plan_any_swiglu(call);
  const Tensor& weight = call.tensor("weight");
  // A meta tensor has no format to tell.
  call.limit("weight", "is not in FRACTAL_NZ",
             [&] { return weight.is_meta() || tensor::is_tiled(weight) || weight.dim() == 5; });
  shapes.push_back({{}, c10::kFloat});
  return shapes;
}

Shapes plan_swiglu_v2(const Call& call) {
  call.check_unused({"smooth_scale", "weight_assist_matrix", "bias", "dequant_mode", "quant_mode",
                     "x_dtype", "weight_dtype", "weight_scale_dtype", "x_scale_dtype"});
  // The schema's default of 0 also stands for float32.
  if (call.integer_or("dequant_dtype", 0) != 0 &&
      call.dtype_or("dequant_dtype", c10::kFloat) != c10::kFloat) {
    call.not_built("a 'dequant_dtype' other than float32");
  }
  check_int8_only(call, "quant_dtype");
  return plan_any_swiglu(call);
}

Tensors swiglu_v2(const HostCall& call) {
  const Groups groups =
      groups_of(call, "group_list", grouping_of(call, Grouping::kEnds), call.tensor("x").size(0));
  const Tensor y = int8_products(call, expert_weights(call, "weight"), only(call, "weight_scale"),
                                 "x_scale", groups);
  const int64_t half = y.size(1) / 2;
  return quantized_rows(activated(y.narrow(1, 0, half), "silu").mul_(y.narrow(1, half, half)));
}

Tensors swiglu(const HostCall& call) {
  Tensors results = swiglu_v2(call);
  results.emplace_back();
  return results;
}

Shapes plan_matmul_finalize(const Call& call) {
  const Sizes sizes = check_int8_experts(call, "w", "pertoken_scale");
  call.check_unused(
      {"bias", "offset", "x_dtype", "w_dtype", "scale_dtype", "pertoken_scale_dtype"});
  call.check(call.dtype_or("dtype", c10::kFloat) == c10::kFloat, "dtype", "must be float32");
  for (const Name argument : {"scale", "row_index"}) {
    call.check(call.has(argument), argument, "is required");
  }
  call.check_dtype("scale", {c10::kFloat, c10::kBFloat16});
  call.check_sizes("scale", call.tensor("scale").dim() == 3 ? Sizes{sizes[0], 1, sizes[2]}
                                                            : Sizes{sizes[0], sizes[2]});
  const Sizes rows{call.tensor("x").sym_size(0)};
  call.check_dtype("row_index", kIndices);
  call.check_sizes("row_index", rows);
  call.check_dtype("logit", c10::kFloat);
  call.check_sizes("logit", rows);
  const int64_t tokens = call.option_up_to("output_bs", std::numeric_limits<int32_t>::max());
  if (tokens == 0) {
    call.not_built("leaving 'output_bs' at 0");
  }
  if (const Tensor& shared = call.tensor("shared_input"); shared.defined()) {
    call.check_dtype("shared_input", c10::kBFloat16);
    call.check_rank("shared_input", 2);
    call.check_sizes("shared_input", {shared.sym_size(0), sizes[2]});
    const int64_t first = call.option_up_to("shared_input_offset", tokens);
    call.check(shared.sym_size(0) <= tokens - first, "shared_input", "has ", shared.sym_size(0),
               " rows, which from row ", first, " on run past the ", tokens, " of the result");
  }
  return {{{tokens, sizes[2]}, c10::kFloat}};
}

Tensors matmul_finalize(const HostCall& call) {
  const int64_t tokens = call.result_sizes(0)[0];
  const int64_t rows = call.tensor("x").size(0);
  const Groups groups = groups_of(call, "group_list", grouping_of(call, Grouping::kSizes), rows);
  const Group used{0, 0, rows_left_over(groups, rows).first};
  const Tensor owners = used.rows_of(call.dense("row_index"));
  call.check((owners.ge(0) & owners.lt(tokens)).all().item<bool>(), "row_index",
             "must hold values in [0, ", tokens - 1, "]");
  const Tensor y = int8_products(call, expert_weights(call, "w"), call.tensor("scale"),
                                 "pertoken_scale", groups);
  const Tensor out =
      mixed(y, {repeated_range(used.size), owners, used.rows_of(call.dense("logit"))}, tokens,
            c10::kFloat);
  if (const Tensor shared = call.wide("shared_input"); shared.defined()) {
    out.narrow(0, call.integer_or("shared_input_offset", 0), shared.size(0))
        .add_(shared, call.real_or("shared_input_weight", 1));
  }
  return {out};
}

// The names of one of npu_ffn's two products.
struct Stage {
  Name weight;
  Name bias;
  Name scale;
  Name weight_scale;
  Name weight_offset;
};

constexpr Stage kStages[] = {
    {"weight1", "bias1", "deq_scale1", "antiquant_scale1", "antiquant_offset1"},
    {"weight2", "bias2", "deq_scale2", "antiquant_scale2", "antiquant_offset2"},
};

// Empty if there are no experts.
Name expert_list(const Call& call) {
  const bool counts = !call.integers("expert_tokens").empty();
  const bool ends = !call.integers("expert_tokens_index").empty();
  call.check(!counts || !ends, "expert_tokens", "and expert_tokens_index cannot both be given");
  return counts ? "expert_tokens" : ends ? "expert_tokens_index" : "";
}

void check_only_if(const Call& call, bool mode, Name argument, Name description) {
  call.check(mode || !call.has(argument), argument, "goes only with ", description);
}

// Gives the number of columns.
SymInt check_stage(const Call& call, const Stage& stage, Sizes sizes, const SymInt& depth,
                   ScalarType result) {
  const ScalarType x = call.tensor("x").scalar_type();
  const bool quantized = x == c10::kChar;
  const bool widened = !quantized && call.tensor("weight1").scalar_type() == c10::kChar;
  call.check_dtype(stage.weight, widened ? c10::kChar : x);
  call.check_rank(stage.weight, std::ssize(sizes) + 2);
  SymInt columns = call.tensor(stage.weight).sym_size(-1);
  Sizes weight = sizes;
  weight.insert(weight.end(), {depth, columns});
  call.check_sizes(stage.weight, weight);
  sizes.push_back(columns);
  for (const Name term : {stage.bias, stage.scale, stage.weight_scale, stage.weight_offset}) {
    call.check_sizes(term, sizes);
  }
  call.check_dtype(stage.bias, quantized ? c10::kInt : x == c10::kHalf ? c10::kHalf : c10::kFloat);
  call.check(call.has(stage.scale) == quantized, stage.scale, "goes with an int8 x and no other");
  constexpr ScalarType kForFloat16[] = {c10::kFloat, c10::kLong, c10::kUInt64};
  call.check_dtype(stage.scale, result == c10::kHalf ? Dtypes(kForFloat16) : Dtypes(result));
  call.check(call.has(stage.weight_scale) == widened, stage.weight_scale,
             "goes with a half x and int8 weights, and no others");
  check_only_if(call, widened, stage.weight_offset, stage.weight_scale);
  call.check_dtype(stage.weight_scale, x);
  call.check_dtype(stage.weight_offset, x);
  return columns;
}

Shapes plan_ffn(const Call& call) {
  const Tensor& x = call.tensor("x");
  call.choice("activation", {"fastgelu", "gelu", "relu", "silu", "geglu", "swiglu", "reglu"});
  if (call.text("activation").ends_with("glu")) {
    call.not_built(c10::str("the gated activation ", call.text("activation")));
  }
  call.check_dtype("x", {c10::kHalf, c10::kBFloat16, c10::kChar});
  call.check_rank("x", 2, 8);
  const bool quantized = x.scalar_type() == c10::kChar;
  const ScalarType result = quantized ? call.dtype_or("output_dtype", c10::kHalf) : x.scalar_type();
  call.check(is_half(result), "output_dtype", "must be float16 or bfloat16, got ", result);
  call.check(call.option_up_to("inner_precise", 1) == 0 ||
                 call.tensor("weight1").scalar_type() != c10::kBFloat16,
             "inner_precise", "must be 0 for bfloat16 weights");
  const Name list = expert_list(call);
  Sizes experts;
  if (!list.empty()) {
    experts.emplace_back(std::ssize(call.integers(list)));
    call.limit(list, "has over 256 entries", [&] { return experts[0] <= 256; });
  }
  const SymInt hidden = check_stage(call, kStages[0], experts, x.sym_size(-1), result);
  const SymInt columns = check_stage(call, kStages[1], experts, hidden, result);
  call.check(columns == x.sym_size(-1), "weight2", "must lead back to the ", x.sym_size(-1),
             " columns of x, got ", columns);
  call.check(call.has("scale") == quantized, "scale", "goes with an int8 x and no other");
  check_only_if(call, quantized, "offset", "an int8 x");
  call.check_dtype("scale", c10::kFloat);
  call.check_dtype("offset", c10::kFloat);
  call.check_sizes("offset", experts.empty() ? Sizes{1} : experts);
  if (experts.empty()) {
    check_one_or(call, "scale", hidden);
  } else if (quantized) {
    call.check_sizes("scale",
                     call.tensor("scale").dim() == 2 ? Sizes{experts[0], hidden} : experts);
  }
  return {like(x, result)};
}

Tensors ffn(const HostCall& call) {
  const Tensor x = call.dense("x").flatten(0, -2);
  const int64_t rows = x.size(0);
  const Name list = expert_list(call);
  const Groups groups =
      list.empty()
          ? Groups{{0, 0, rows}}
          : covering_groups(call, list,
                            list == "expert_tokens" ? Grouping::kSizes : Grouping::kEnds, rows);
  const auto table = [&](Name argument) {
    const Tensor& tensor = call.tensor(argument);
    return list.empty() && tensor.defined() ? tensor.unsqueeze(0) : tensor;
  };
  const auto run = [&](const Stage& stage, const Tensor& input) {
    Tensor out = x.new_empty({rows, call.tensor(stage.weight).size(-1)}, c10::kFloat);
    run_by_group({.x = input,
                  .weight = table(stage.weight),
                  .out = out,
                  .bias = table(stage.bias),
                  .scale = scale_values(table(stage.scale)),
                  .weight_scale = table(stage.weight_scale),
                  .weight_offset = table(stage.weight_offset)},
                 groups);
    return out;
  };
  Tensor hidden = activated(run(kStages[0], x), call.text("activation"));
  if (call.has("scale")) {
    hidden = scaled_by_group(hidden, tensor::plain(table("scale")), groups);
    for (const Group& group : call.has("offset") ? groups : Groups()) {
      group.rows_of(hidden).add_(group.entry_of(call.wide("offset")));
    }
    hidden = codes_of(hidden);
  }
  return {run(kStages[1], hidden)};
}

const Declarations kExpertLayersOperators = {
    {.name = "npu_grouped_matmul_swiglu_quant",
     .plan = plan_swiglu,
     .compute = swiglu,
     .tiles = launch::Tiles::kKept,
     .modes = "int8",
     .missing = "int4 weights"},
    {.name = "npu_grouped_matmul_swiglu_quant_v2",
     .plan = plan_swiglu_v2,
     .compute = swiglu_v2,
     .tiles = launch::Tiles::kKept,
     .modes = "int8, with one stacked weight",
     .missing = "int4; float8"},
    {.name = "npu_grouped_matmul_finalize_routing",
     .plan = plan_matmul_finalize,
     .compute = matmul_finalize,
     .tiles = launch::Tiles::kKept,
     .modes = "int8; a shared expert",
     .missing = "int4 weights; float8; `output_bs` of 0"},
    {.name = "npu_ffn",
     .plan = plan_ffn,
     .compute = ffn,
     .tiles = launch::Tiles::kKept,
     .modes = "dense or by expert; half, int8, or half by int8",
     .missing = "`geglu`, `swiglu`, `reglu`"},
};

}  // namespace
}  // namespace softnpu::ops::npu
