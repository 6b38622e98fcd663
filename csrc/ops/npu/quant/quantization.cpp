#include "ops/npu/quant/quantization.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>

#include "card/dtype_codes.h"
#include "ops/declare/declaration.h"
#include "ops/npu/quant/row_groups.h"
#include "runtime/context.h"
#include "tensor/tensors.h"

namespace softnpu::ops::npu {
namespace {

// A packed scale keeps the top 19 bits of a float32, and a signed offset of 9 bits above them.
constexpr int64_t kScaleBits = 0xFFFFE000;
constexpr int kDroppedBits = 13;
constexpr int kOffsetShift = 37;
constexpr int kOffsetBits = 9;
constexpr int64_t kPackedMark = int64_t{1} << 46;

float highest_code(Width width) { return width == Width::kInt8 ? 127 : 7; }

Tensor packed_int4(const Tensor& codes) {
  const Tensor pairs = codes.to(c10::kChar).unflatten(-1, {codes.size(-1) / 2, 2});
  const Tensor bytes = pairs.select(-1, 0).bitwise_and(0xf).bitwise_or(pairs.select(-1, 1) * 16);
  return bytes.numel() == 0 ? Tensor() : bytes.contiguous().view(c10::kInt);
}

Tensor saturated(const Tensor& values, double lowest, double highest) {
  return values.round().nan_to_num_(0).clamp_(lowest, highest);
}

bool is_packed_scale(const Tensor& scale) { return !scale.is_floating_point(); }

}  // namespace

Width width_of(const Call& call, Name argument) {
  constexpr int kInt4 = std::ranges::find(card::kDtypeCodes, "int4", &card::DtypeCode::name)->code;
  const int64_t code = call.integer_or(argument, 0);
  if (code == kInt4 || code == static_cast<int>(c10::kQUInt4x2)) {
    return Width::kInt4;
  }
  const ScalarType dtype = call.dtype_or(argument, c10::kChar);
  if (c10::isFloat8Type(dtype) || dtype == c10::kFloat4_e2m1fn_x2) {
    call.not_built(c10::str("quantizing to ", dtype));
  }
  call.check(dtype == c10::kChar || dtype == c10::kQInt8, argument,
             "must be torch.int8 or torch.quint4x2, got ", dtype);
  return Width::kInt8;
}

void check_int8_only(const Call& call, Name argument) {
  call.check(width_of(call, argument) == Width::kInt8, argument, "must be torch.int8, got int4");
}

Shape shape_of_codes(const Call& call, Name argument, Sizes sizes, Width width) {
  if (width == Width::kInt8) {
    return {std::move(sizes), c10::kChar};
  }
  call.check(!sizes.empty() && sizes.back() % kInt4PerWord == 0, argument,
             "needs a last axis that is a multiple of 8 for int4, got ",
             c10::SymIntArrayRef(sizes));
  sizes.back() = sizes.back() / kInt4PerWord;
  return {std::move(sizes), c10::kInt};
}

Shape shape_of_row_scales(Sizes sizes) {
  sizes.pop_back();
  return {std::move(sizes), c10::kFloat};
}

void check_one_or(const Call& call, Name argument, const SymInt& count) {
  if (const Tensor& tensor = call.tensor(argument); tensor.defined()) {
    call.check(tensor.dim() == 1 && (tensor.sym_size(0) == count || tensor.sym_size(0) == 1),
               argument, "must have sizes [1] or [", count, "], got ", tensor.sym_sizes());
  }
}

Tensor codes_of(const Tensor& values, const Tensor& scale, const Tensor& offset, Width width) {
  Tensor real = values.to(c10::kFloat);
  real = scale.defined() ? real * scale.to(c10::kFloat) : real;
  real = offset.defined() ? real + offset.to(c10::kFloat) : real;
  const Tensor codes = saturated(real, -highest_code(width) - 1, highest_code(width));
  return width == Width::kInt8 ? codes.to(c10::kChar) : packed_int4(codes);
}

Tensors quantized_rows(const Tensor& values, Width width) {
  const Tensor dense = tensor::row_major(values);
  const Tensor codes = dense.new_empty(dense.sizes(), c10::kChar);
  const Tensor scales = dense.new_empty(dense.sizes().slice(0, dense.dim() - 1), c10::kFloat);
  kernels::quantize(scales.numel(),
                    {dense.size(-1), dense_rows(dense), highest_code(width),
                     codes.data_ptr<int8_t>(), scales.data_ptr<float>()},
                    runtime::cores());
  return {width == Width::kInt8 ? codes : packed_int4(codes), scales};
}

Tensor unpacked_int4(const Tensor& words) {
  const Tensor dense = tensor::row_major(words);
  std::vector<int64_t> sizes = dense.sizes().vec();
  sizes.back() *= kInt4PerWord;
  Tensor codes = dense.new_empty(sizes, c10::kChar);
  kernels::unpack_int4(dense.numel(), dense.const_data_ptr<int32_t>(), codes.data_ptr<int8_t>(),
                       runtime::cores());
  return codes;
}

Tensor scale_values(const Tensor& scale) {
  if (!scale.defined()) {
    return scale;
  }
  const Tensor plain = tensor::plain(scale);
  return is_packed_scale(plain)
             ? plain.view(c10::kLong).bitwise_and(kScaleBits).to(c10::kInt).view(c10::kFloat)
             : plain.to(c10::kFloat);
}

Tensor packed_offset(const Tensor& scale) {
  if (!scale.defined() || !is_packed_scale(scale)) {
    return {};
  }
  // Up to the sign bit, and down again.
  return tensor::plain(scale)
      .view(c10::kLong)
      .__lshift__(64 - kOffsetShift - kOffsetBits)
      .__rshift__(64 - kOffsetBits)
      .to(c10::kFloat);
}

namespace {

Shapes plan_dynamic_quant(const Call& call) {
  const Tensor& x = call.tensor("input");
  call.check_unused({"quant_mode", "dst_type_max"});
  call.check_dtype("input", kHalves);
  call.check_rank("input", 2, 8);
  call.check(x.sym_size(-1) > 0, "input", "has rows with no elements: ", x.sym_sizes());
  call.check_dtype("smooth_scales", x.scalar_type());
  if (call.has("group_index")) {
    call.check(call.has("smooth_scales"), "group_index", "needs smooth_scales");
    call.check_dtype("group_index", c10::kInt);
    call.check_rank("group_index", 1);
    call.check_sizes("smooth_scales", {call.tensor("group_index").sym_size(0), x.sym_size(-1)});
  } else {
    call.check_sizes("smooth_scales", {x.sym_size(-1)});
  }
  return {shape_of_codes(call, "input", sizes_of(x), width_of(call, "dst_type")),
          shape_of_row_scales(sizes_of(x))};
}

Tensor smoothed_rows(const HostCall& call) {
  const Tensor rows = call.tensor("input").flatten(0, -2);
  if (call.has("group_index")) {
    return scaled_by_group(rows, call.wide("smooth_scales"),
                           covering_groups(call, "group_index", Grouping::kEnds, rows.size(0)));
  }
  return call.has("smooth_scales") ? rows * call.wide("smooth_scales") : rows;
}

Tensors dynamic_quant(const HostCall& call) {
  return quantized_rows(smoothed_rows(call), width_of(call, "dst_type"));
}

Shapes plan_asymmetric(const Call& call) {
  Shapes shapes = plan_dynamic_quant(call);
  shapes.push_back(shapes.back());
  return shapes;
}

Tensors asymmetric(const HostCall& call) {
  const Width width = width_of(call, "dst_type");
  const Tensor rows = smoothed_rows(call).to(c10::kFloat);
  const Tensor top = rows.amax(1, /*keepdim=*/true);
  const Tensor scale = (top - rows.amin(1, /*keepdim=*/true)) / (2 * highest_code(width) + 1);
  const Tensor offset = (top / scale).neg_().add_(highest_code(width));
  return {codes_of(rows / scale, {}, offset, width), scale, offset};
}

// int8 and int4 aside.
std::optional<ScalarType> wider_codes(const Call& call) {
  constexpr std::pair<ScalarType, ScalarType> kPlainTwins[] = {{c10::kQUInt8, c10::kByte},
                                                               {c10::kQInt32, c10::kInt}};
  for (const auto& [quantized, plain] : kPlainTwins) {
    const int64_t code = call.integer("dtype");
    if (code == static_cast<int>(quantized) || code == static_cast<int>(plain)) {
      return plain;
    }
  }
  return std::nullopt;
}

int64_t scaled_axis(const Call& call) {
  const Tensor& x = call.tensor("input");
  if (call.flag("div_mode")) {
    return call.axis("axis", x);
  }
  return call.integer("axis") == -2 ? call.axis("axis", x) : x.dim() - 1;
}

Shapes plan_quantize(const Call& call) {
  const Tensor& x = call.tensor("input");
  const Tensor& scales = call.tensor("scales");
  call.check_dtype("input", kFloats);
  call.check_rank("input", 1, 8);
  call.check_dtype("scales", kFloats);
  if (!call.flag("div_mode")) {
    call.check_dtype("scales", x.scalar_type());
    call.check_dtype("zero_points", x.scalar_type());
    call.check(!wider_codes(call), "dtype",
               "must be torch.qint8 or torch.quint4x2 unless div_mode");
  }
  const SymInt channels = x.sym_size(scaled_axis(call));
  for (const Name argument : {"scales", "zero_points"}) {
    const Tensor& terms = call.has(argument) ? call.tensor(argument) : scales;
    call.check(terms.sym_numel() == channels || terms.sym_numel() == 1, argument, "must have 1 or ",
               channels, " elements, got ", terms.sym_sizes());
  }
  if (const auto dtype = wider_codes(call)) {
    return {like(x, *dtype)};
  }
  const Width width = width_of(call, "dtype");
  call.check(width == Width::kInt8 || !call.flag("div_mode"), "dtype",
             "can be torch.quint4x2 only with div_mode=False");
  return {shape_of_codes(call, "input", sizes_of(x), width)};
}

Tensors quantize(const HostCall& call) {
  Tensor real = call.wide("input");
  std::vector<int64_t> sizes(real.dim() - scaled_axis(call), 1);
  const auto along_axis = [&](Name argument) {
    sizes.front() = call.tensor(argument).numel();
    return call.tensor(argument).to(c10::kFloat).reshape(sizes);
  };
  real = call.flag("div_mode") ? real / along_axis("scales") : real * along_axis("scales");
  if (call.has("zero_points")) {
    real.add_(along_axis("zero_points"));
  }
  const std::optional<ScalarType> dtype = wider_codes(call);
  if (dtype == c10::kInt) {
    using Limits = std::numeric_limits<int32_t>;
    return {saturated(real.to(c10::kDouble), Limits::min(), Limits::max())};
  }
  return {dtype ? saturated(real, 0, 255) : codes_of(real, {}, {}, width_of(call, "dtype"))};
}

Shapes plan_anti_quant(const Call& call) {
  const Tensor& x = call.tensor("x");
  call.check_dtype("x", {c10::kChar, c10::kInt});
  call.check_rank("x", 1, 8);
  const bool packed = x.scalar_type() == c10::kInt;
  call.check(!call.has("src_dtype") || packed == (width_of(call, "src_dtype") == Width::kInt4),
             "src_dtype", "must be torch.int8 for int8 codes, and torch.quint4x2 for int32 ones");
  Sizes sizes = sizes_of(x);
  sizes.back() *= packed ? kInt4PerWord : 1;
  call.check_dtype("scale", {c10::kFloat, c10::kBFloat16});
  check_one_or(call, "scale", sizes.back());
  call.check_like("offset", call.tensor("scale"));
  const ScalarType dtype = call.dtype_or("dst_dtype", c10::kHalf);
  call.check(is_half(dtype), "dst_dtype", "must be float16 or bfloat16, got ", dtype);
  return {{sizes, dtype}};
}

Tensors anti_quant(const HostCall& call) {
  const Tensor& x = call.tensor("x");
  const Tensor real = (x.scalar_type() == c10::kInt ? unpacked_int4(x) : x).to(c10::kFloat);
  return {(call.has("offset") ? real.add_(call.wide("offset")) : real).mul_(call.wide("scale"))};
}

Shapes plan_group_quant(const Call& call) {
  const Tensor& x = call.tensor("x");
  call.check_dtype("x", kFloats);
  call.check_rank("x", 2);
  call.check_dtype("group_index", kIndices);
  call.check_rank("group_index", 1);
  call.check_dtype("scale", kFloats);
  call.check_sizes("scale", {call.tensor("group_index").sym_size(0), x.sym_size(1)});
  call.check_dtype("offset", call.tensor("scale").scalar_type());
  call.check_sizes("offset", {1});
  return {shape_of_codes(call, "x", sizes_of(x), width_of(call, "dst_dtype"))};
}

Tensors group_quant(const HostCall& call) {
  const Tensor& x = call.tensor("x");
  const Groups groups = covering_groups(call, "group_index", Grouping::kEnds, x.size(0));
  return {codes_of(scaled_by_group(x, call.wide("scale"), groups), {}, call.tensor("offset"),
                   width_of(call, "dst_dtype"))};
}

Shapes plan_block_quant(const Call& call) {
  const Tensor& x = call.tensor("x");
  call.check_unused({"round_mode", "dst_type_max"});
  check_int8_only(call, "dst_type");
  call.check_dtype("x", kHalves);
  call.check_rank("x", 2, 3);
  call.check_not_empty("x");
  call.check(call.real("min_scale") >= 0, "min_scale", "cannot be negative, got ",
             call.real("min_scale"));
  Sizes blocks = sizes_of(x);
  for (const auto& [argument, axis] : {std::pair("row_block_size", 2), {"col_block_size", 1}}) {
    const int64_t size = call.integer(argument);
    call.check(size >= 1 && size <= 512, argument, "must be 1 to 512, got ", size);
    blocks[x.dim() - axis] = (blocks[x.dim() - axis] + size - 1) / size;
  }
  return {like(x, c10::kChar), {blocks, c10::kFloat}};
}

Tensors block_quant(const HostCall& call) {
  const Tensor x = call.wide("x");
  const int64_t height = call.integer("row_block_size");
  const int64_t width = call.integer("col_block_size");
  const int64_t down = call.result_sizes(1)[x.dim() - 2];
  const int64_t across = call.result_sizes(1).back();
  const Tensor padded =
      at::constant_pad_nd(x, {0, across * width - x.size(-1), 0, down * height - x.size(-2)});
  const Tensor blocks = padded.reshape({-1, down, height, across, width});
  const Tensor scale = blocks.abs().amax({2, 4}, /*keepdim=*/true) / highest_code(Width::kInt8);
  if (call.real("min_scale") > 0) {
    scale.clamp_max_(1 / call.real("min_scale"));
  }
  const Tensor codes = codes_of(blocks / scale).reshape(padded.sizes());
  return {codes.narrow(-2, 0, x.size(-2)).narrow(-1, 0, x.size(-1)), scale};
}

Shapes plan_int4pack(const Call& call) {
  call.check_dtype("weight", c10::kInt);
  call.check_rank("weight", 2);
  return {shape_of_codes(call, "weight", sizes_of(call.tensor("weight")), Width::kInt4)};
}

Tensors int4pack(const HostCall& call) {
  call.check_range("weight", -8, 7);
  return {packed_int4(call.tensor("weight"))};
}

Shapes plan_pack_scale(const Call& call) {
  call.option_up_to("round_mode", 1);
  for (const Name argument : {"scale", "offset"}) {
    call.check_dtype(argument, c10::kFloat);
    call.check_rank(argument, 1, 2);
    call.check_not_empty(argument);
  }
  Sizes sizes = sizes_of(call.tensor("scale"));
  if (call.has("offset")) {
    const SymInt count = call.tensor("offset").sym_numel();
    sizes.back() = sizes.size() == 1 && sizes.back() == 1 ? count : sizes.back();
    call.check(sizes.size() == 1 || sizes[0] == 1, "scale",
               "must be one row when there is an offset, got ", c10::SymIntArrayRef(sizes));
    call.check(count == sizes.back() || count == 1, "offset", "must have 1 or ", sizes.back(),
               " elements, got ", count);
  }
  return {{sizes, c10::kLong}};
}

Tensors pack_scale(const HostCall& call) {
  Tensor bits = call.tensor("scale").view(c10::kInt).to(c10::kLong);
  if (call.integer_or("round_mode", 0) == 1) {
    const Tensor odd = bits.__rshift__(kDroppedBits).bitwise_and(1);
    bits = bits + odd + ((1 << (kDroppedBits - 1)) - 1);
  }
  bits = bits.bitwise_and(kScaleBits).bitwise_or(kPackedMark);
  if (!call.has("offset")) {
    return {bits};
  }
  const Tensor offset = saturated(call.tensor("offset").flatten(), -256, 255).to(c10::kLong);
  return {bits.bitwise_or(offset.bitwise_and((1 << kOffsetBits) - 1).__lshift__(kOffsetShift))};
}

const Declarations kQuantizationOperators = {
    {.name = "npu_dynamic_quant",
     .plan = plan_dynamic_quant,
     .compute = dynamic_quant,
     .modes = "int8, int4; smoothing, also by expert",
     .missing = "float8; `quant_mode` other than `pertoken`"},
    {.name = "npu_dynamic_quant_asymmetric",
     .plan = plan_asymmetric,
     .compute = asymmetric,
     .modes = "int8, int4; smoothing, also by expert",
     .missing = "float8; `quant_mode` other than `pertoken`"},
    {.name = "npu_quantize",
     .plan = plan_quantize,
     .compute = quantize,
     .modes = "int8, uint8, int32, int4; both values of `div_mode`",
     .missing = "float8"},
    {.name = "npu_anti_quant",
     .plan = plan_anti_quant,
     .compute = anti_quant,
     .modes = "int8, int4",
     .missing = "float8"},
    {.name = "npu_group_quant",
     .plan = plan_group_quant,
     .compute = group_quant,
     .modes = "int8, int4"},
    {.name = "npu_dynamic_block_quant",
     .plan = plan_block_quant,
     .compute = block_quant,
     .modes = "int8",
     .missing = "float8"},
    {.name = "npu_convert_weight_to_int4pack", .plan = plan_int4pack, .compute = int4pack},
    {.name = "npu_trans_quant_param",
     .plan = plan_pack_scale,
     .compute = pack_scale,
     .modes = "`round_mode` 0, and 1 with ties to even"},
};

}  // namespace
}  // namespace softnpu::ops::npu
