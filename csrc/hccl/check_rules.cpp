#include "hccl/check_rules.h"

#include <c10/util/accumulate.h>

#include <algorithm>

#include "base/names.h"
#include "compat/tensor.h"
#include "device/streams.h"
#include "hccl/faults.h"
#include "runtime/runtime.h"
#include "runtime/violation.h"
#include "tensor/tensors.h"

namespace softnpu::hccl {
namespace {

using at::Tensor;
using runtime::violation;

const Names kTransferable = {"bool",     "uint8",   "uint16",  "uint32",        "uint64",
                             "int8",     "int16",   "int32",   "int64",         "float16",
                             "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"};

void check_dtype(const Form& form, const Collective& call, c10::ScalarType dtype) {
  const auto name = c10::getDtypeNames(dtype).first;
  if (!is_in(name, kTransferable)) {
    violation("collective-dtype",
              {.op = form.name, .words = "Unsupported data type for HCCL process group"}, "torch.",
              name);
  }
  if (!reduces(call.kind)) {
    return;
  }
  const auto refuse = [&](card::RuleId rule, const std::string& types) {
    violation(
        rule,
        {.op = form.name, .words = c10::str("HCCL ", form.name, ": Unsupported data type ", types)},
        "torch.", name);
  };
  if (is_in(name, {"uint16", "uint32", "float8_e4m3fn", "float8_e5m2"})) {
    refuse("reduction-dtype", c10::str("at::k", dtype));
  }
  if (is_in(name, {"uint64", "float64"})) {
    refuse("reduction-64-bits", c10::str("at::k", dtype));
  }
  if (call.kind == Kind::kReduceScatter && is_in(name, {"bool", "uint8"})) {
    refuse("reduce-scatter-bytes", "at::kByte/at::kBool");
  }
}

void check_reduction(const Form& form, const Collective& call) {
  using enum Reduction;
  const c10::ScalarType dtype = call.first().scalar_type();
  const auto takes = [&](bool holds) {
    require(holds, kDistType, "HCCL ", form.name, ": ReduceOp.", name_of(call.reduction),
            " does not take torch.", c10::getDtypeNames(dtype).first);
  };
  if (call.reduction == kAnd || call.reduction == kOr || call.reduction == kXor) {
    violation("bitwise-reduction",
              {.op = form.name,
               .words = c10::str("Cannot use ReduceOp.", name_of(call.reduction), " with HCCL")},
              describe(call));
    takes(c10::isIntegralType(dtype, /*includeBool=*/true));
  } else if (call.reduction == kScaledSum) {
    takes(c10::isFloatingType(dtype) || c10::isComplexType(dtype));
  } else if (call.reduction != kSum && call.reduction != kAverage) {
    takes(!c10::isComplexType(dtype));
  }
}

void check_layout(const Form& form, const Tensor& tensor, Layout layout) {
  const bool fits =
      layout == Layout::kAny || tensor.is_contiguous() ||
      (layout == Layout::kDense && tensor.is_non_overlapping_and_dense()) ||
      (layout == Layout::kContiguous && tensor.is_contiguous(tensor.suggest_memory_format()));
  if (!fits) {
    violation("collective-strides",
              {.op = form.name,
               .words = layout == Layout::kDense ? "Tensors must be non-overlapping and dense"
                                                 : "Tensors must be contiguous"},
              "sizes ", tensor.sizes(), " and strides ", tensor.strides(), " in ", form.name);
  }
  if (!tensor::is_tiled(tensor)) {
    return;
  }
  if (tensor.storage_offset() != 0) {
    violation("collective-tiled-offset",
              {.op = form.name,
               .words = "For a tensor of internal format, it's storage_offset must be 0"},
              "offset ", tensor.storage_offset(), " in ", form.name);
  }
  if (layout == Layout::kRaw) {
    violation("collective-tiled-operand", {c10::str("HCCL ", form.name)},
              layout::name_of(tensor::format_of(tensor)));
  }
}

}  // namespace

void check_rules(const Form& form, const Collective& call) {
  const Tensor& first = call.first();
  const auto for_each_operand = [&](const auto& visit) {
    std::ranges::for_each(call.inputs, [&](const Tensor& input) { visit(input, form.inputs); });
    std::ranges::for_each(call.outputs, [&](const Tensor& out) { visit(out, form.outputs); });
  };
  for_each_operand([&](const Tensor& tensor, Layout /*layout*/) {
    require(tensor.is_privateuseone() && tensor.layout() == c10::kStrided && !tensor.is_nested() &&
                !compat::is_zero_tensor(tensor),
            kDistType, "Tensors must be NPU and dense");
    require(tensor.device() == first.device(), kDistParameter, "HCCL ", form.name,
            ": all tensors must be on one device, but got ", first.device(), " and ",
            tensor.device());
    require(!tensor.is_conj() && !tensor.is_neg(), kDistType, "HCCL ", form.name,
            ": a tensor has its conjugate or negative bit set. Resolve it first");
    require(!reduces(call.kind) || tensor.dtype() == first.dtype(), kDistType, "HCCL ", form.name,
            ": Tensors must have identical type, but got ", first.dtype(), " and ", tensor.dtype());
    tensor::check_in_storage(form.name, tensor);
  });
  for_each_operand([&](const Tensor& tensor, Layout layout) {
    check_layout(form, tensor, layout);
    check_dtype(form, call, tensor.scalar_type());
  });
  check_reduction(form, call);
  if (device::is_external(runtime::current_place(first.device().index()).stream)) {
    violation("collective-external-stream", {c10::str("HCCL ", form.name)},
              "an ExternalStream as the current stream");
  }
}

std::vector<int64_t> block_counts(const Tensor& tensor, c10::IntArrayRef rows, int ranks) {
  require(tensor.dim() > 0, kDistParameter,
          "Scalar input tensor is not supported: it has no dim 0");
  const int64_t total = tensor.size(0);
  std::vector<int64_t> counts = rows.vec();
  if (rows.empty()) {
    require(total % ranks == 0, kDistParameter,
            "Tensor's dim 0 does not divide equally across group size: ", total, " rows and ",
            ranks, " ranks");
    counts.assign(ranks, total / ranks);
  }
  require(std::ssize(counts) == ranks, kDistParameter,
          "Number of tensor splits not equal to group size: ", rows, " and ", ranks, " ranks");
  require(
      std::ranges::all_of(counts, [&](int64_t count) { return 0 <= count && count <= total; }) &&
          c10::sum_integers(counts) == total,
      kDistParameter, "Split sizes doesn't match total dim 0 size: ", rows, " and ", total,
      " rows");
  for (int64_t& count : counts) {
    count *= c10::multiply_integers(tensor.sizes().slice(1));
  }
  return counts;
}

}  // namespace softnpu::hccl
