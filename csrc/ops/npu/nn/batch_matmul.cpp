// Batched matrix products, plain or with their operands and result transposed.
#include "ops/declare/declaration.h"
#include "ops/matmul_wide.h"
#include "ops/npu/quant/quantization.h"

namespace softnpu::ops::npu {
namespace {

Values batch_product(const Call& call) {
  const Tensor& input = call.tensor("input");
  call.check_dtype("mat2", input.scalar_type());
  const Tensor y = input.matmul(call.tensor("mat2"));
  const std::vector<int64_t> sizes = call.integers("output_sizes");
  return {sizes.empty() ? y : y.reshape(sizes)};
}

// The operators below have a weight for each attention head, and put the rows first in the result.

bool permutes_as(const Call& call, Name argument, c10::IntArrayRef order) {
  return order.equals(call.integers(argument));
}

void check_order(const Call& call, Name argument, c10::IntArrayRef order) {
  call.check(!call.has(argument) || permutes_as(call, argument, order), argument, "must be ", order,
             ", got ", call[argument]);
}

void check_usual_orders(const Call& call) {
  call.check(!call.has("bias"), "bias", "is not supported by the card");
  check_order(call, "perm_x2", {0, 1, 2});
  check_order(call, "perm_y", {1, 0, 2});
}

Tensor batch_first(const Call& call) {
  const Tensor& x = call.tensor("input");
  return permutes_as(call, "perm_x1", {1, 0, 2}) ? x.transpose(0, 1) : x;
}

Shapes plan_transpose_product(const Call& call) {
  const Tensor& x = call.tensor("input");
  const bool turned = permutes_as(call, "perm_x1", {1, 0, 2});
  call.check(turned || !call.has("perm_x1") || permutes_as(call, "perm_x1", {0, 1, 2}), "perm_x1",
             "must be [0, 1, 2] or [1, 0, 2], got ", call["perm_x1"]);
  check_usual_orders(call);
  call.check_dtype("input", kFloats);
  call.check_dtype("weight", x.scalar_type());
  call.check_rank("input", 3);
  call.check_rank("weight", 3);
  const SymInt batch = x.sym_size(turned ? 1 : 0);
  const SymInt rows = x.sym_size(turned ? 0 : 1);
  const SymInt columns = call.tensor("weight").sym_size(2);
  call.check_sizes("weight", {batch, x.sym_size(2), columns});
  call.limit("weight", "has a side that is not a multiple of 16",
             [&] { return x.size(2) % 16 == 0 && columns % 16 == 0; });
  const int64_t parts = call.integer_or("batch_split_factor", 1);
  call.check(parts >= 1 && batch * columns % parts == 0, "batch_split_factor", "must divide ",
             batch * columns, ", got ", parts);
  if (call.has("scale")) {
    call.check(parts == 1, "batch_split_factor", "must be 1 with a scale, got ", parts);
    call.check_dtype("scale", kPackedScales);
    call.check_sizes("scale", {batch * columns});
    return {{{rows, 1, batch * columns}, c10::kChar}};
  }
  return {{parts == 1 ? Sizes{rows, batch, columns} : Sizes{parts, rows, batch * columns / parts},
           x.scalar_type()}};
}

Tensors transpose_product(const HostCall& call) {
  const Tensor y = matmul_wide(batch_first(call), call.tensor("weight")).transpose(0, 1).flatten(1);
  if (const Tensor& scale = call.tensor("scale"); scale.defined()) {
    return {codes_of(y, scale_values(scale), packed_offset(scale))};
  }
  const int64_t parts = call.integer_or("batch_split_factor", 1);
  return {y.unflatten(1, {parts, y.size(1) / parts}).transpose(0, 1)};
}

Shapes plan_transpose_float8(const Call& call) {
  const Tensor& x = call.tensor("x1");
  call.check_unused({"group_sizes", "batch_split_factor"});
  for (const auto& [operand, named] : {std::pair("x1", "x1_dtype"), {"x2", "x2_dtype"}}) {
    const ScalarType own = call.tensor(operand).scalar_type();
    if (call.dtype_or(named, own) != own) {
      call.not_built(c10::str("an '", named, "' other than the tensor's"));
    }
    call.check_dtype(operand, {c10::kFloat8_e4m3fn, c10::kFloat8_e5m2});
    call.check_rank(operand, 3);
  }
  check_order(call, "perm_x1", {1, 0, 2});
  check_usual_orders(call);
  const SymInt columns = call.tensor("x2").sym_size(2);
  call.check_sizes("x2", {x.sym_size(1), x.sym_size(2), columns});
  for (const Name scale : {"x1_scale", "x2_scale"}) {
    call.check(call.has(scale), scale, "is required");
    call.check_dtype(scale, c10::kFloat);
    call.check_sizes(scale, {scale == "x1_scale" ? x.sym_size(0) : columns});
  }
  const ScalarType dtype = call.dtype_or("dtype", c10::kHalf);
  call.check(is_half(dtype), "dtype", "must be float16 or bfloat16, got ", dtype);
  return {{{x.sym_size(0), x.sym_size(1), columns}, dtype}};
}

Tensors transpose_float8(const HostCall& call) {
  const Tensor y = matmul_wide(call.wide("x1").transpose(0, 1), call.wide("x2"));
  return {
      y.mul_(call.tensor("x2_scale")).mul_(call.tensor("x1_scale").unsqueeze(1)).transpose(0, 1)};
}

const Declarations kBatchMatmulOperators = {
    {.name = "npu_bmmV2", .composite = batch_product},
    {.name = "npu_transpose_batchmatmul",
     .plan = plan_transpose_product,
     .compute = transpose_product,
     .tiles = launch::Tiles::kKept,
     .modes = "both values of `perm_x1`; `batch_split_factor`; int8 results"},
    {.name = "npu_transpose_quant_batchmatmul",
     .listed_for = card::k950,
     .plan = plan_transpose_float8,
     .compute = transpose_float8,
     .modes = "float8, scaled by row and by column",
     .missing = "HiFloat8; MX scales"},
};

}  // namespace
}  // namespace softnpu::ops::npu
