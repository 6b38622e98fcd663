#include "ops/npu/quant/quant_matmul.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/silu.h>

#include <deque>

#include "kernels/gemm/grouped.h"
#include "ops/declare/declaration.h"
#include "ops/host_libraries.h"
#include "ops/matmul_wide.h"
#include "ops/npu/quant/quantization.h"
#include "runtime/context.h"
#include "runtime/violation.h"
#include "tensor/tensors.h"

namespace softnpu::ops::npu {
namespace {

bool is_packed(const Tensor& tensor) { return tensor.scalar_type() == c10::kInt; }

Tensor wide(const Tensor& tensor) { return tensor::plain(tensor).to(c10::kFloat); }

void unpack(Linear& linear) {
  if (is_packed(linear.x)) {
    linear.x = unpacked_int4(linear.x);
  }
  if (is_packed(linear.weight)) {
    linear.weight = linear.weight.size(0) == linear.x.size(1)
                        ? unpacked_int4(linear.weight)
                        : unpacked_int4(linear.weight.t()).t();
  }
}

// A scale that changes along the depth cannot wait until after the sum.
bool scales_by_group(const Linear& linear) {
  return linear.weight_scale.defined() && linear.weight_scale.dim() == 2 &&
         linear.weight_scale.size(0) > 1;
}

void dequantize_weight(Linear& linear) {
  const Tensor scale = wide(std::exchange(linear.weight_scale, {}));
  const Tensor offset = std::exchange(linear.weight_offset, {});
  linear.weight = wide(linear.weight);
  const int64_t depth = linear.weight.size(0);
  const int64_t size = linear.group_size > 0 ? linear.group_size : depth / scale.size(0);
  for (int64_t group = 0; group < scale.size(0); ++group) {
    const Tensor rows = linear.weight.slice(0, group * size, (group + 1) * size);
    (offset.defined() ? rows.add_(wide(offset[group])) : rows).mul_(scale[group]);
  }
}

// Where the product goes: to `out` itself, if nothing follows.
Tensor sums_for(const Linear& linear) {
  const ScalarType dtype = linear.x.is_floating_point() ? c10::kFloat : c10::kInt;
  const bool bare = !linear.bias.defined() && !linear.weight_scale.defined() &&
                    !linear.scale.defined() && !linear.token_scale.defined();
  return linear.out.scalar_type() == dtype || (bare && dtype == c10::kFloat)
             ? linear.out
             : linear.out.new_empty(linear.out.sizes(), dtype);
}

bool is_better_on_onednn(const Linear& linear, const Tensor& sums) {
  const ScalarType dtype = sums.scalar_type();
  return linear.x.scalar_type() == dtype && linear.weight.scalar_type() == dtype &&
         !tensor::is_tiled(linear.x) && !tensor::is_tiled(linear.weight) &&
         onednn_multiplies_faster(dtype, sums.size(0), sums.size(1), linear.x.size(1));
}

void finish(const Linear& linear, const Tensor& sums) {
  const int64_t columns = sums.size(1);
  Tensors held;
  const auto line = [&]<class T>(const Tensor& terms, int64_t count, T) -> const T* {
    if (!terms.defined()) {
      return nullptr;
    }
    const Tensor values = tensor::plain(terms).to(c10::CppTypeToScalarType<T>::value).flatten();
    return held.emplace_back(values.expand({count}).contiguous()).template const_data_ptr<T>();
  };
  const bool integer_bias = linear.bias.defined() && !linear.bias.is_floating_point();
  if (linear.out.scalar_type() == c10::kInt) {
    if (integer_bias) {
      sums.add_(tensor::plain(linear.bias));
    }
    return;
  }
  if (linear.weight_offset.defined()) {
    sums.addr_(wide(linear.x).sum(1), wide(linear.weight_offset).flatten().expand({columns}));
  }
  const kernels::Rescaling work{
      columns,
      dense_rows(sums),
      integer_bias ? line(linear.bias, columns, int32_t{}) : nullptr,
      line(linear.weight_scale.defined() ? linear.weight_scale : linear.scale, columns, float{}),
      line(linear.bias.defined() && !integer_bias ? linear.bias : linear.offset, columns, float{}),
      line(linear.token_scale, sums.size(0), float{}),
      dense_rows(linear.out)};
  if (!held.empty() || !sums.is_same(linear.out)) {
    kernels::rescale(sums.size(0), work, runtime::cores());
  }
}

void run_together(c10::ArrayRef<Linear> linears) {
  std::deque<MatrixOperand> operands;
  std::vector<kernels::Gemm> products;
  Tensors sums;
  for (const Linear& linear : linears) {
    Tensor& into = sums.emplace_back(sums_for(linear));
    if (linear.x.size(1) == 0) {
      into = linear.accumulates ? into : into.zero_();
    } else if (is_better_on_onednn(linear, into)) {
      at::mm_out(into, linear.x, linear.weight);
    } else {
      products.push_back({1, into.size(0), into.size(1), linear.x.size(1),
                          operands.emplace_back(linear.x).matrix(),
                          operands.emplace_back(linear.weight).matrix(), matrix_of(into),
                          linear.accumulates ? matrix_of(into) : kernels::Matrix()});
    }
  }
  kernels::multiply_each(std::move(products), runtime::cores());
  for (size_t i = 0; i < linears.size(); ++i) {
    finish(linears[i], sums[i]);
  }
}

}  // namespace

void run_linears(std::vector<Linear> linears) {
  std::vector<Linear> in_place;
  for (Linear& each : linears) {
    Linear linear = std::move(each);
    if (linear.out.numel() == 0) {
      continue;
    }
    // Only one widened weight is held at a time.
    const bool widens = is_packed(linear.weight) || scales_by_group(linear);
    unpack(linear);
    if (scales_by_group(linear)) {
      dequantize_weight(linear);
    }
    widens ? run_together(linear) : in_place.push_back(std::move(linear));
  }
  run_together(in_place);
}

SymInt depth_of(const Tensor& x) { return x.sym_size(-1) * (is_packed(x) ? kInt4PerWord : 1); }

SymInt columns_of(const Call& call, Name argument, const Tensor& weight, const SymInt& depth) {
  if (weight.sym_size(-2) == depth) {
    return depth_of(weight);
  }
  // The transposed view of a weight that was packed as [n, k].
  call.check(is_packed(weight) && weight.sym_size(-2) * kInt4PerWord == depth &&
                 (weight.sym_stride(-2) == 1 || weight.sym_size(-2) == 1),
             argument, "must be [..., ", depth, ", n] to match the depth of the input, got ",
             weight.sym_sizes());
  return weight.sym_size(-1);
}

Tensor activated(const Tensor& values, Name activation) {
  if (activation.starts_with("gelu")) {
    return at::gelu(values, activation == "gelu_tanh" ? "tanh" : "none");
  }
  if (activation == "fastgelu") {
    return values * (values * 1.702).sigmoid();
  }
  return activation == "silu" ? at::silu(values) : activation == "relu" ? values.relu() : values;
}

namespace {

Sizes broadcast_batch(const Call& call, Name argument, const Tensor& left, const Tensor& right) {
  Sizes batch(std::max(left.dim(), right.dim()) - 2, 1);
  for (const Tensor& operand : {left, right}) {
    for (int64_t axis = 0; axis < operand.dim() - 2; ++axis) {
      SymInt& size = batch[batch.size() - (operand.dim() - 2) + axis];
      const SymInt own = operand.sym_size(axis);
      call.check(own == size || own == 1 || size == 1, argument, "has batch axes that do not ",
                 "broadcast: ", left.sym_sizes(), " by ", right.sym_sizes());
      size = own == 1 ? size : own;
    }
  }
  return batch;
}

// Of x1 @ x2.
Sizes product_sizes(const Call& call) {
  const Tensor& x1 = call.tensor("x1");
  call.check_rank("x1", 2, 6);
  call.check_rank("x2", 2, 6);
  call.check_dtype("x2", x1.scalar_type());
  Sizes sizes = broadcast_batch(call, "x2", x1, call.tensor("x2"));
  sizes.push_back(x1.sym_size(-2));
  sizes.push_back(columns_of(call, "x2", call.tensor("x2"), depth_of(x1)));
  return sizes;
}

Sizes integer_product_sizes(const Call& call, Name token_scale) {
  call.check_dtype("x1", {c10::kChar, c10::kInt});
  Sizes sizes = product_sizes(call);
  for (const Name argument : {"x1", "x2"}) {
    call.check_not_empty(argument);
    call.limit(argument, "has a last axis above 65535",
               [&] { return call.tensor(argument).size(-1) <= 65535; });
  }
  call.check_dtype(token_scale, c10::kFloat);
  call.check_sizes(token_scale, {call.tensor("x1").sym_size(-2)});
  const bool batched = call.has("bias") && call.tensor("bias").dim() == 3 && sizes.size() == 3;
  call.check_sizes("bias", batched ? Sizes{sizes[0], 1, sizes[2]} : Sizes{sizes.back()});
  return sizes;
}

// Runs `whole` for each matrix of a batch. Operands and a bias of higher rank broadcast.
Tensor run_batched(const Linear& whole) {
  std::vector<Linear> items{whole};
  for (int64_t rank = whole.out.dim(); rank > 2; --rank) {
    std::vector<Linear> inner;
    for (const Linear& item : items) {
      for (int64_t index = 0; index < item.out.size(0); ++index) {
        Linear& part = inner.emplace_back(item);
        for (Tensor* tensor : {&part.x, &part.weight, &part.out, &part.bias}) {
          if (tensor->defined() && tensor->dim() == rank) {
            *tensor = tensor->select(0, tensor->size(0) == 1 ? 0 : index);
          }
        }
      }
    }
    items = std::move(inner);
  }
  run_linears(std::move(items));
  return whole.out;
}

Tensor wide_result(const HostCall& call) {
  return call.tensor("x1").new_empty(call.result_sizes(0), c10::kFloat);
}

void check_quant_matmul_dtypes(const Call& call, ScalarType dtype) {
  const bool per_token = call.has("pertoken_scale");
  const ScalarType scale = call.tensor("scale").scalar_type();
  call.check(dtype == c10::kChar || dtype == c10::kInt || is_half(dtype), "output_dtype",
             "must be int8, int32, float16 or bfloat16, got ", dtype);
  if (scale == c10::kHalf) {
    runtime::violation("quant-matmul-float16-scale", {call.name(), "aclnnQuantMatmulV5"},
                       "a float16 'scale'");
  } else if (dtype == c10::kBFloat16 || dtype == c10::kInt) {
    call.check_dtype("scale", {c10::kFloat, c10::kBFloat16});
  } else if (per_token) {
    call.check_dtype("scale", c10::kFloat);
  } else {
    call.check_dtype("scale", {c10::kFloat, c10::kLong, c10::kUInt64});
  }
  call.check(!per_token || is_half(dtype), "pertoken_scale",
             "needs output_dtype float16 or bfloat16, got ", dtype);
  call.check(!call.has("offset") || dtype == c10::kChar, "offset", "needs an int8 result, got ",
             dtype);
  call.check_dtype("offset", c10::kFloat);
  if (dtype == c10::kBFloat16) {
    call.check_dtype("bias", {c10::kInt, c10::kBFloat16, c10::kFloat});
  } else if (per_token) {
    call.check_dtype("bias", {c10::kInt, c10::kHalf, c10::kBFloat16, c10::kFloat});
  } else {
    call.check_dtype("bias", c10::kInt);
  }
  call.check(!is_packed(call.tensor("x1")) || is_half(dtype), "output_dtype",
             "must be float16 or bfloat16 for int4 operands, got ", dtype);
}

bool has_int4_groups(const Call& call) {
  return is_packed(call.tensor("x1")) && call.tensor("scale").dim() == 2;
}

// 0 leaves the groups to share the depth equally.
int64_t int4_group_size(const Call& call) {
  const std::vector<int64_t> sizes = call.integers("group_sizes");
  call.check(sizes.empty() || (sizes.size() == 3 && std::ranges::min(sizes) >= 0 && sizes[0] <= 1 &&
                               sizes[1] <= 1 && sizes[2] <= 65535),
             "group_sizes", "must be [1, 1, size], with 0 for any of them, got ",
             c10::IntArrayRef(sizes));
  return sizes.empty() ? 0 : sizes[2];
}

Shapes plan_int4_groups(const Call& call) {
  const Sizes sizes = product_sizes(call);
  const SymInt depth = depth_of(call.tensor("x1"));
  const int64_t size = int4_group_size(call);
  const SymInt groups = size > 0 ? (depth + size - 1) / size : call.tensor("scale").sym_size(0);
  call.check(groups > 0 && (size > 0 || depth % groups == 0), "scale", "has ", groups,
             " groups, which do not divide the depth of ", depth);
  call.check_rank("x1", 2);
  call.check_rank("x2", 2);
  call.check(!call.has("bias"), "bias", "cannot go with a 2-d scale");
  for (const Name term : {"scale", "offset", "pertoken_scale"}) {
    call.check(call.has(term), term, "is needed with a 2-d scale");
    call.check_dtype(term, term == "offset" ? c10::kHalf : c10::kFloat);
  }
  call.check_sizes("scale", {groups, sizes[1]});
  call.check_sizes("offset", {groups, sizes[1]});
  call.check_sizes("pertoken_scale",
                   call.tensor("pertoken_scale").dim() == 2 ? Sizes{sizes[0], 1} : Sizes{sizes[0]});
  const ScalarType dtype = call.dtype_or("output_dtype", c10::kChar);
  call.check(is_half(dtype), "output_dtype", "must be float16 or bfloat16, got ", dtype);
  return {{sizes, dtype}};
}

// Unlike the other operators, this one subtracts its offset.
Tensors int4_groups(const HostCall& call) {
  return {run_batched({.x = wide(unpacked_int4(call.tensor("x1"))),
                       .weight = call.tensor("x2"),
                       .out = call.empty_result(0),
                       .token_scale = call.tensor("pertoken_scale"),
                       .weight_scale = call.tensor("scale"),
                       .weight_offset = call.wide("offset").neg(),
                       .group_size = int4_group_size(call)})};
}

Shapes plan_quant_matmul(const Call& call) {
  call.check_unused({"x1_dtype", "x2_dtype", "pertoken_scale_dtype", "scale_dtype", "y_scale"});
  if (has_int4_groups(call)) {
    return plan_int4_groups(call);
  }
  call.check_unused({"group_sizes"});
  if (c10::isFloat8Type(call.tensor("x1").scalar_type())) {
    call.not_built("float8");
  }
  const Sizes sizes = integer_product_sizes(call, "pertoken_scale");
  const ScalarType dtype = call.dtype_or("output_dtype", c10::kChar);
  check_quant_matmul_dtypes(call, dtype);
  check_one_or(call, "scale", sizes.back());
  check_one_or(call, "offset", sizes.back());
  return {{sizes, dtype}};
}

// Callers who pack an offset into the scale also pass it as an argument, and it counts once.
Tensor offset_for(const HostCall& call, const Tensor& scale, Name argument) {
  const Tensor packed = packed_offset(scale);
  return packed.defined() && packed.any().item<bool>() ? packed : call.wide(argument);
}

Tensors quant_matmul(const HostCall& call) {
  if (has_int4_groups(call)) {
    return int4_groups(call);
  }
  const Tensor& scale = call.tensor("scale");
  Linear linear{.x = call.tensor("x1"),
                .weight = call.tensor("x2"),
                .out = call.empty_result(0),
                .bias = call.tensor("bias"),
                .scale = scale_values(scale),
                .token_scale = call.tensor("pertoken_scale")};
  if (linear.out.scalar_type() == c10::kChar) {
    linear.offset = offset_for(call, scale, "offset");
  }
  return {run_batched(linear)};
}

Shapes plan_quant_matmul_gelu(const Call& call) {
  const Sizes sizes = integer_product_sizes(call, "x1_scale");
  if (call.has("approximate")) {
    call.choice("approximate", {"gelu_erf", "gelu_tanh"});
  }
  call.check_dtype("x2_scale", {c10::kFloat, c10::kBFloat16});
  check_one_or(call, "x2_scale", sizes.back());
  call.check_dtype("bias", {c10::kInt, c10::kHalf, c10::kBFloat16, c10::kFloat});
  const auto is_bfloat16 = [&](Name argument) {
    return call.has(argument) && call.tensor(argument).scalar_type() == c10::kBFloat16;
  };
  return {{sizes, is_bfloat16("x2_scale") || is_bfloat16("bias") ? c10::kBFloat16 : c10::kHalf}};
}

Tensors quant_matmul_gelu(const HostCall& call) {
  const Tensor y = run_batched({.x = call.tensor("x1"),
                                .weight = call.tensor("x2"),
                                .out = wide_result(call),
                                .bias = call.tensor("bias"),
                                .scale = call.wide("x2_scale"),
                                .token_scale = call.tensor("x1_scale")});
  return {activated(y, call.text_or("approximate", "gelu_erf"))};
}

Shapes plan_reduce_sum(const Call& call) {
  call.check_dtype("x1", c10::kChar);
  call.check_rank("x1", 3);
  call.check_not_empty("x1");
  const Sizes sizes = product_sizes(call);
  call.check_sizes("x2", {call.tensor("x1").sym_size(0), call.tensor("x1").sym_size(2), sizes[2]});
  for (const Name argument : {"x1_scale", "x2_scale"}) {
    call.check(call.has(argument), argument, "is required");
  }
  call.check_dtype("x1_scale", c10::kFloat);
  call.check_sizes("x1_scale", {sizes[0], sizes[1]});
  call.check_dtype("x2_scale", c10::kBFloat16);
  call.check_sizes("x2_scale", {sizes[2]});
  return {{{sizes[1], sizes[2]}, c10::kBFloat16}};
}

Tensors reduce_sum(const HostCall& call) {
  const Tensor sums = matmul_wide(call.tensor("x1"), call.tensor("x2"));
  return {(sums * call.wide("x1_scale").unsqueeze(2)).sum(0) * call.wide("x2_scale")};
}

void check_one_row(const Call& call, Name argument, const SymInt& columns) {
  if (const Tensor& terms = call.tensor(argument); terms.defined()) {
    call.check_rank(argument, 1, 2);
    call.check(terms.sym_numel() == terms.sym_size(-1) &&
                   (terms.sym_size(-1) == columns || terms.sym_size(-1) == 1),
               argument, "must be one row of 1 or ", columns, " elements, got ", terms.sym_sizes());
  }
}

Shapes plan_weight_quant(const Call& call) {
  const Tensor& x = call.tensor("x");
  call.check_unused({"weight_dtype"});
  call.option_up_to("inner_precise", 1);
  call.check_dtype("x", kHalves);
  call.check_dtype("weight", {c10::kChar, c10::kInt});
  for (const Name argument : {"x", "weight"}) {
    call.check_rank(argument, 2);
    call.check_not_empty(argument);
  }
  const SymInt depth = x.sym_size(1);
  const SymInt columns = columns_of(call, "weight", call.tensor("weight"), depth);
  call.limit("weight", "has a side above 65535",
             [&] { return depth <= 65535 && columns <= 65535; });
  call.check_dtype("antiquant_scale", x.scalar_type());
  if (const int64_t size = call.option_up_to("antiquant_group_size", 1 << 30); size > 0) {
    call.limit("antiquant_group_size", "is not a multiple of 32 below the depth",
               [&] { return size % 32 == 0 && depth > size; });
    call.check_sizes("antiquant_scale", {(depth + size - 1) / size, columns});
  } else {
    check_one_row(call, "antiquant_scale", columns);
  }
  call.check_like("antiquant_offset", call.tensor("antiquant_scale"));
  call.check_dtype("bias", x.scalar_type() == c10::kHalf ? c10::kHalf : c10::kFloat);
  call.check_dtype("quant_scale", {c10::kFloat, c10::kLong, c10::kUInt64});
  call.check_dtype("quant_offset", c10::kFloat);
  for (const Name argument : {"bias", "quant_scale", "quant_offset"}) {
    check_one_row(call, argument, columns);
  }
  call.check(call.has("quant_scale") || !call.has("quant_offset"), "quant_offset",
             "needs quant_scale");
  return {{{x.sym_size(0), columns}, call.has("quant_scale") ? c10::kChar : x.scalar_type()}};
}

Tensors weight_quant(const HostCall& call) {
  const Tensor& x = call.tensor("x");
  const Tensor& scale = call.tensor("quant_scale");
  const Tensor y =
      scale.defined() ? x.new_empty(call.result_sizes(0), c10::kFloat) : call.empty_result(0);
  run_linears({{.x = x,
                .weight = call.tensor("weight"),
                .out = y,
                .bias = call.tensor("bias"),
                .weight_scale = call.tensor("antiquant_scale"),
                .weight_offset = call.tensor("antiquant_offset"),
                .group_size = call.integer("antiquant_group_size")}});
  if (!scale.defined()) {
    return {y};
  }
  return {codes_of(y, scale_values(scale), offset_for(call, scale, "quant_offset"))};
}

Shapes plan_fused_matmul(const Call& call) {
  const Tensor& x1 = call.tensor("x1");
  call.choice("fused_op_type", {"", "16cast32", "add", "mul", "relu", "gelu_erf", "gelu_tanh"});
  const Name fused = call.text("fused_op_type");
  const bool gelu = fused.starts_with("gelu");
  call.check_dtype("x1", gelu ? Dtypes(kHalves) : Dtypes(kFloats));
  const Sizes sizes = product_sizes(call);
  call.check(!gelu || !call.has("bias"), "bias", "cannot go with ", fused);
  call.check_dtype("bias", {x1.scalar_type(), c10::kFloat});
  check_one_row(call, "bias", sizes.back());
  call.check(call.has("x3") == (fused == "add" || fused == "mul"), "x3",
             "goes with 'add' and 'mul' and nothing else, got '", fused, "'");
  if (const Tensor& x3 = call.tensor("x3"); x3.defined()) {
    call.check_dtype("x3", x1.scalar_type());
    call.check_rank("x3", 2, std::ssize(sizes));
    Sizes expected(sizes.end() - x3.dim(), sizes.end());
    expected[0] = x3.dim() > 2 && x3.sym_size(0) == 1 ? 1 : expected[0];
    call.check_sizes("x3", expected);
  }
  return {{sizes, fused == "16cast32" ? c10::kFloat : x1.scalar_type()}};
}

Tensors fused_matmul(const HostCall& call) {
  const Tensor y = run_batched({.x = call.tensor("x1"),
                                .weight = call.tensor("x2"),
                                .out = wide_result(call),
                                .bias = call.tensor("bias")});
  const Name fused = call.text("fused_op_type");
  if (call.has("x3")) {
    return {fused == "add" ? y.add_(call.wide("x3")) : y.mul_(call.wide("x3"))};
  }
  return {activated(y, fused)};
}

const Declarations kQuantMatmulOperators = {
    {.name = "npu_quant_matmul",
     .plan = plan_quant_matmul,
     .compute = quant_matmul,
     .tiles = launch::Tiles::kKept,
     .modes =
         "int8, and int4 also by group; int8, int32 and half results; packed scales; FRACTAL_NZ",
     .missing = "float8; int8 by int4; int8 by block"},
    {.name = "npu_quant_matmul_gelu",
     .plan = plan_quant_matmul_gelu,
     .compute = quant_matmul_gelu,
     .tiles = launch::Tiles::kKept,
     .modes = "int8 and int4 operands; `gelu_erf`, `gelu_tanh`"},
    {.name = "npu_quant_matmul_reduce_sum",
     .plan = plan_reduce_sum,
     .compute = reduce_sum,
     .tiles = launch::Tiles::kKept},
    {.name = "npu_weight_quant_batchmatmul",
     .plan = plan_weight_quant,
     .compute = weight_quant,
     .tiles = launch::Tiles::kKept,
     .modes = "int8 and int4 weights, scaled by tensor, channel or group; int8 results",
     .missing = "float8 weights"},
    {.name = "npu_fused_matmul",
     .listed_for = card::k950,
     .plan = plan_fused_matmul,
     .compute = fused_matmul,
     .tiles = launch::Tiles::kKept,
     .modes = "every `fused_op_type`"},
};

}  // namespace
}  // namespace softnpu::ops::npu
