// The Open Compute Project's microscaling formats, in which a block of values shares a power of
// two.
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>

#include "ops/declare/declaration.h"
#include "ops/npu/quant/quantization.h"

namespace softnpu::ops::npu {
namespace {

constexpr int64_t kBlock = 32;  // where no argument says otherwise
constexpr int kNotFinite = 255;

struct Microscaled {
  ScalarType dtype;
  float largest;

  bool is_float4() const { return dtype == c10::kFloat4_e2m1fn_x2; }
};

Microscaled microscaled_type(const Call& call, Name argument = "dst_type") {
  constexpr Microscaled kTypes[] = {
      {c10::kFloat4_e2m1fn_x2, 6}, {c10::kFloat8_e4m3fn, 448}, {c10::kFloat8_e5m2, 57344}};
  const ScalarType dtype = call.dtype_or(argument, c10::kFloat4_e2m1fn_x2);
  const Microscaled* type = std::ranges::find(kTypes, dtype, &Microscaled::dtype);
  call.check(type != std::end(kTypes), argument, "must be a float8 or float4 type, got ", dtype);
  return *type;
}

// The scales go in pairs, along a new last axis.
Sizes scale_sizes(Sizes sizes, int64_t axis, int64_t block) {
  sizes[axis] = (sizes[axis] + 2 * block - 1) / (2 * block);
  sizes.emplace_back(2);
  return sizes;
}

// Of the codes and the scales.
Shapes plan_codes(const Call& call, Name input, int64_t axis, int64_t block) {
  const Tensor& x = call.tensor(input);
  const Microscaled type = microscaled_type(call);
  call.check(call.integer("scale_alg") == 0 || !type.is_float4(), "scale_alg",
             "can be 1 only for float8");
  Shape codes = like(x, type.is_float4() ? c10::kByte : type.dtype);
  if (type.is_float4()) {
    call.check(x.sym_size(-1) % 2 == 0, input, "needs an even last axis, got ", x.sym_sizes());
    codes.sizes.back() = x.sym_size(-1) / 2;
  }
  return {codes, {scale_sizes(sizes_of(x), axis, block), c10::kByte}};
}

Shapes plan_mx_quantize(const Call& call) {
  call.check_unused({"round_mode", "dst_type_max"});
  const int64_t method = call.option_up_to("scale_alg", 2);
  if (method == 2) {
    call.not_built("scale_alg 2");
  }
  const double floor = call.real_or("max_low_bound", 0);
  call.check(floor == 0 || (floor > 0 && method == 1), "max_low_bound",
             "must be 0, or positive with scale_alg 1, got ", floor);
  call.check_dtype("input", kFloats);
  call.check_rank("input", 1, 7);
  const int64_t block = call.option_up_to("block_size", 1024);
  call.check(block > 0 && block % 32 == 0, "block_size", "must be a multiple of 32, got ", block);
  return plan_codes(call, "input", call.axis("axis", call.tensor("input")), block);
}

// Biased by 127, like float32's own, or kNotFinite.
Tensor shared_exponents(const HostCall& call, const Tensor& peaks, const Microscaled& type) {
  constexpr int kMantissaBits = 23;
  Tensor exponents;
  if (call.integer("scale_alg") == 0) {
    exponents = peaks.view(c10::kInt).__rshift__(kMantissaBits) - std::ilogb(type.largest);
  } else {
    const Tensor bits =
        (peaks.clamp_min(call.real_or("max_low_bound", 0)) / type.largest).view(c10::kInt);
    // Rounds up. The lowest power of two is half way through the subnormal numbers.
    exponents = (bits + ((1 << kMantissaBits) - 1))
                    .__rshift__(kMantissaBits)
                    .masked_fill_(bits.le(1 << (kMantissaBits - 1)), 0);
  }
  return exponents.clamp_(0, 254).masked_fill_(peaks.isfinite().logical_not_(), kNotFinite);
}

// The magnitudes are 0 to 2 in halves, then 3, 4 and 6.
Tensor packed_float4(const Tensor& values) {
  const Tensor size = values.abs().nan_to_num_(0);
  const Tensor codes =
      (size * 2).round_().minimum(size.round() + 2).minimum((size / 2).round_() + 4);
  const Tensor pairs = codes.add(values.signbit(), 8).unflatten(-1, {values.size(-1) / 2, 2});
  return pairs.select(-1, 0).add(pairs.select(-1, 1), 16);
}

Tensor unpacked_float4(const Tensor& bytes) {
  const Tensor codes =
      at::stack({bytes.remainder(16), bytes.__rshift__(4)}, -1).flatten(-2).to(c10::kFloat);
  const Tensor low = codes.remainder(8);
  const Tensor size = (low / 2).maximum(low - 2).maximum(low * 2 - 8);
  return size.where(codes < 8, -size);
}

enum class NonFinite { kKept, kZeroed };  // the codes of a block that is not finite

Tensors codes_and_scales(const HostCall& call, const Tensor& input, int64_t axis, int64_t block,
                         NonFinite non_finite) {
  const Microscaled type = microscaled_type(call);
  const Tensor x = input.movedim(axis, -1);
  const int64_t length = x.size(-1);
  const int64_t pairs = (length + 2 * block - 1) / (2 * block);
  const Tensor blocks =
      at::constant_pad_nd(x, {0, 2 * pairs * block - length}).unflatten(-1, {2 * pairs, block});
  const Tensor exponents = shared_exponents(call, blocks.abs().amax(-1), type);
  exponents.slice(-1, (length + block - 1) / block).zero_();
  const Tensor scaled = blocks * (127 - exponents).to(c10::kFloat).exp2_().unsqueeze(-1);
  if (non_finite == NonFinite::kZeroed) {
    scaled.masked_fill_(exponents.eq(kNotFinite).unsqueeze(-1), 0);
  }
  const Tensor values = scaled.clamp_(-type.largest, type.largest)
                            .flatten(-2)
                            .narrow(-1, 0, length)
                            .movedim(-1, axis);
  return {type.is_float4() ? packed_float4(values) : values,
          exponents.unflatten(-1, {pairs, 2}).movedim(-2, axis)};
}

Tensors mx_quantize(const HostCall& call) {
  return codes_and_scales(call, call.wide("input"), call.axis("axis", call.tensor("input")),
                          call.integer("block_size"), NonFinite::kKept);
}

Shapes plan_dequantize(const Call& call) {
  const Tensor& x = call.tensor("x");
  const Microscaled type =
      call.has("src_type") ? microscaled_type(call, "src_type") : Microscaled{c10::kFloat8_e4m3fn};
  call.check_dtype("x", type.is_float4() ? c10::kByte : type.dtype);
  call.check_rank("x", 1, 7);
  call.check(!call.has("axis") || call.axis("axis", x) == x.dim() - 1, "axis",
             "must be the last, got ", call.integer_or("axis", -1));
  const ScalarType dtype = call.dtype_or("dst_type", c10::kBFloat16);
  call.check(std::ranges::count(kFloats, dtype) > 0, "dst_type",
             "must be torch.float16, torch.bfloat16 or torch.float32, got ", dtype);
  Shape values = like(x, dtype);
  values.sizes.back() *= type.is_float4() ? 2 : 1;
  call.check_dtype("mxscale", {c10::kByte, c10::kFloat8_e8m0fnu});
  call.check_sizes("mxscale", scale_sizes(values.sizes, x.dim() - 1, kBlock));
  return {values};
}

Tensors dequantize(const HostCall& call) {
  const Tensor& x = call.tensor("x");
  const Tensor values = x.scalar_type() == c10::kByte ? unpacked_float4(x) : call.wide("x");
  const Tensor scales =
      call.tensor("mxscale").view(c10::kFloat8_e8m0fnu).to(c10::kFloat).flatten(-2);
  return {values * scales.repeat_interleave(kBlock, -1).narrow(-1, 0, values.size(-1))};
}

Name norm_input(const Call& call) { return call.has("x1") ? "x1" : "x"; }

// The codes, with an addend the sum, the scales, and rstd.
Shapes plan_mx_norm(const Call& call) {
  const Name input = norm_input(call);
  const Tensor& x = call.tensor(input);
  call.check_dtype(input, kHalves);
  call.check_rank(input, 1, 7);
  call.check_dtype("gamma", {x.scalar_type(), c10::kFloat});
  call.check_sizes("gamma", x.sym_size(-1));
  call.check_like("beta", call.tensor("gamma"));
  call.option_up_to("scale_alg", 1);
  call.check_unused({"round_mode"});
  Shapes shapes = plan_codes(call, input, x.dim() - 1, kBlock);
  if (call.has("x2")) {
    call.check_like("x2", x);
    shapes.insert(shapes.begin() + 1, like(x));
  }
  shapes.push_back(like(x, c10::kFloat));
  shapes.back().sizes.back() = 1;
  return shapes;
}

Tensors mx_norm(const HostCall& call) {
  const Tensor x = call.has("x2") ? call.wide("x1") + call.wide("x2") : call.wide("x");
  const Values normal =
      call.invoke("npu::npu_rms_norm", {{"input", x}, {"gamma", call.wide("gamma")}});
  const Tensor y =
      call.has("beta") ? normal[0].toTensor() + call.wide("beta") : normal[0].toTensor();
  Tensors results = codes_and_scales(call, y, y.dim() - 1, kBlock, NonFinite::kZeroed);
  if (call.has("x2")) {
    results.insert(results.begin() + 1, x);
  }
  results.push_back(normal[1].toTensor());
  return results;
}

Values norm_with_rstd_if_needed(const Call& call) {
  Values results = call.invoke(c10::str("softnpu::", call.name()));
  if (!call.tensor(norm_input(call)).requires_grad()) {
    results.back() = results.back().toTensor().new_empty({0});
  }
  return results;
}

#define SOFTNPU_MX_NORM_ARGUMENTS                                                           \
  "Tensor gamma, Tensor? beta, float epsilon, int scale_alg, str round_mode=\"rint\", int " \
  "dst_type=296"

Declaration norm_named(Name name) {
  return {.name = name,
          .composite = norm_with_rstd_if_needed,
          .modes = "float8 and E2M1; rstd is empty unless the input requires grad",
          .missing = "E1M2; rounding other than `rint`"};
}

const Declarations kMicroscalingOperators = {
    {.name = "npu_dynamic_mx_quant",
     .listed_for = card::k950,
     .plan = plan_mx_quantize,
     .compute = mx_quantize,
     .modes = "float8 and E2M1, saturating, along any axis; `scale_alg` 0 and 1",
     .missing = "E1M2; `scale_alg` 2; rounding other than `rint`"},
    {.name = "npu_anti_mx_quant",
     .listed_for = card::k950,
     .plan = plan_dequantize,
     .compute = dequantize,
     .modes = "float8 and E2M1, along the last axis",
     .missing = "E1M2"},
    norm_named("npu_rms_norm_dynamic_mx_quant"),
    norm_named("npu_add_rms_norm_dynamic_mx_quant"),
    {.name = "softnpu::npu_rms_norm_dynamic_mx_quant(Tensor x, " SOFTNPU_MX_NORM_ARGUMENTS
             ") -> (Tensor, Tensor, Tensor)",
     .listed_for = card::k950,
     .plan = plan_mx_norm,
     .compute = mx_norm},
    {.name = "softnpu::npu_add_rms_norm_dynamic_mx_quant(Tensor x1, Tensor "
             "x2, " SOFTNPU_MX_NORM_ARGUMENTS ") -> (Tensor, Tensor, Tensor, Tensor)",
     .listed_for = card::k950,
     .plan = plan_mx_norm,
     .compute = mx_norm},
};

}  // namespace
}  // namespace softnpu::ops::npu
