#include "check/portability.h"

#include <bit>
#include <cmath>

#include "check/shadow/contents.h"
#include "launch/check_rules.h"
#include "runtime/options.h"
#include "tensor/tensors.h"

namespace softnpu::check {
namespace {

using launch::dtype_bit;

int64_t operand_bytes(const launch::Operator& op, const c10::IValue* arguments) {
  int64_t bytes = 0;
  for (const launch::Operator::Operand& operand : op.operands) {
    launch::for_each_tensor(arguments[operand.position], [&](const at::Tensor& tensor) {
      bytes += tensor.numel() * tensor.element_size();
    });
  }
  return bytes;
}

void check_format_cast(const launch::Task& task, const Usage& usage, Findings& found) {
  const c10::IValue* arguments = task.op.arguments(task.stack);
  layout::Format to{};
  if (task.op.name == "softnpu::convert_format") {
    to = layout::format_from_id(arguments[1].toInt());
  } else if (usage.is_copy && task.info.any_tiled()) {
    to = tensor::format_of(arguments[0].toTensor());
  } else {
    return;
  }
  const at::Tensor& source = arguments[usage.is_copy ? 1 : 0].toTensor();
  if (const layout::Format from = tensor::format_of(source); from != to) {
    found.push_back({.rule = "format-cast-in-loop",
                     .detail = c10::str(layout::name_of(from), " to ", layout::name_of(to)),
                     .bytes = source.numel() * source.element_size()});
  }
}

// The factories refuse for the chip that the device acts as. Others start with jit_compile on.
void check_complex_elsewhere(const launch::Task& task, Findings& found) {
  constexpr launch::DtypeSet kComplex =
      dtype_bit(c10::kComplexHalf) | dtype_bit(c10::kComplexFloat) | dtype_bit(c10::kComplexDouble);
  if ((task.info.dtypes & kComplex) == 0 || runtime::jit_compile()) {
    return;
  }
  const auto refuses = [](const card::Chip& chip) { return runtime::jit_compile_on(chip.series); };
  if (const uint64_t chips = chips_where(refuses)) {
    found.push_back(
        {.rule = "complex-with-jit", .detail = "it starts as True there", .chips = chips});
  }
}

bool is_finite(const at::Tensor& tensor) {
  constexpr std::pair<c10::ScalarType, FloatFormat> kFormats[] = {{c10::kHalf, kFloat16},
                                                                  {c10::kBFloat16, kBFloat16},
                                                                  {c10::kFloat, kFloat32},
                                                                  {c10::kDouble, kFloat64}};
  for (const auto& [dtype, format] : kFormats) {
    if (tensor.scalar_type() == dtype && has_bytes(tensor)) {
      return !any_infinite_or_nan(physical_footprint_of(tensor), format);
    }
  }
  return true;
}

}  // namespace

void check_portability(const launch::Task& task, const Usage& usage, Listener& listener,
                       Findings& found) {
  check_format_cast(task, usage, found);
  check_complex_elsewhere(task, found);
  if (usage.hf32_switch != nullptr && (task.info.dtypes & dtype_bit(c10::kFloat)) != 0 &&
      listener.allows_hf32(usage.hf32_switch)) {
    found.push_back({"hf32", c10::str("torch.npu.", usage.hf32_switch, ".allow_hf32 is True")});
  }
  if (launch::RulesAlreadyChecked::active()) {
    return;
  }
  if (!task.op.fallback_name.empty()) {
    found.push_back({.rule = "host-fallback",
                     .detail = task.op.fallback_name,
                     .bytes = operand_bytes(task.op, task.op.arguments(task.stack))});
  }
  if (const launch::DtypeSet omitted = usage.undocumented_dtypes & task.info.dtypes) {
    const auto dtype = static_cast<c10::ScalarType>(std::countr_zero(omitted));
    found.push_back({"undocumented-dtype",
                     c10::str(usage.name, " got torch.", c10::getDtypeNames(dtype).first)});
  }
  if (usage.unsupporting_chips != 0) {
    found.push_back(
        {.rule = "undocumented-operator", .detail = usage.name, .chips = usage.unsupporting_chips});
  }
}

OverflowWatch::OverflowWatch(const launch::Task& task, const Usage& usage) {
  const c10::IValue* arguments = task.op.arguments(task.stack);
  const bool casts =
      usage.is_copy && arguments[0].toTensor().dtype() != arguments[1].toTensor().dtype();
  watching_ = (task.info.dtypes & dtype_bit(c10::kHalf)) != 0 && (usage.computes || casts) &&
              !usage.operands.empty() &&
              std::none_of(arguments, arguments + task.op.argument_count, [](const auto& value) {
                return value.isDouble() && !std::isfinite(value.toDouble());
              });
  for (const Usage::Operand& operand : usage.operands) {
    if (!watching_ || operand.overwritten) {
      continue;
    }
    // The others are looked at only if a result asks for it.
    launch::for_each_tensor(arguments[operand.position], [&](const at::Tensor& tensor) {
      if (operand.written) {
        watching_ = watching_ && is_finite(tensor);
      } else {
        operands_.push_back(tensor);
      }
    });
  }
}

void OverflowWatch::check(c10::ArrayRef<c10::IValue> results, Findings& found) const {
  if (!watching_) {
    return;
  }
  bool overflows = false;
  for (const c10::IValue& result : results) {
    launch::for_each_tensor(result, [&](const at::Tensor& tensor) {
      overflows |= tensor.scalar_type() == c10::kHalf && !tensor.is_cpu() && !is_finite(tensor);
    });
  }
  if (overflows && std::ranges::all_of(operands_, is_finite)) {
    found.push_back({"float16-overflow"});
  }
}

}  // namespace softnpu::check
