#include "launch/check_rules.h"

#include <algorithm>
#include <bit>

#include "card/names.h"
#include "device/settings.h"
#include "runtime/card_rules.h"
#include "tensor/tensors.h"

namespace softnpu::launch {
namespace {

std::string failure_of(const Operator& op) {
  return runtime::kernel_failure(op.name, card::aclnn_name(op.overload, /*with_scalar=*/false));
}

void report_fallback(const Operator& op) {
  TORCH_CHECK(!device::settings().refuse_host_fallback, "The operator '", op.fallback_name,
              "' is not currently supported on the NPU backend, and "
              "TORCH_NPU_FALLBACK_CPU_DISABLE=1 forbids running it on the CPU [rule host-fallback]",
              runtime::error_suffix(runtime::ErrorCode::kOpsUnsupported));
  runtime::warn_once(
      op.fallback_name,
      "CAUTION: The operator '" + op.fallback_name +
          "' is not currently supported on the NPU backend and will fall back to run on the "
          "CPU. On the card that copies its operands to the host and back.");
}

void refuse_tiles(const Operator& op, const c10::IValue* arguments) {
  for (const Operator::Operand& operand : op.operands) {
    for_each_tensor(arguments[operand.position], [&](const at::Tensor& tensor) {
      if (tensor::is_tiled(tensor)) {
        runtime::refuse_if_enforced("tiled-operand", runtime::ErrorCode::kOpsUnsupported, op.name,
                                    "'", op.handle.schema().arguments()[operand.position].name(),
                                    "' in ", layout::name_of(tensor::format_of(tensor)));
      }
    });
  }
}

void check_nz_weight(const Operator& op, const c10::IValue* arguments) {
  const std::optional<int> position = op.handle.schema().argumentIndexWithName("mat2");
  if (!position || !card::lists("mm addmm", card::family_of(op.overload))) {
    return;
  }
  const at::Tensor& weight = arguments[*position].toTensor();
  if (tensor::format_of(weight) != layout::Format::kFractalNZ) {
    return;
  }
  const c10::IntArrayRef sizes = tensor::descriptor_of(tensor::storage_of(weight))->base_sizes;
  if (sizes.size() == 2 && std::ranges::count(sizes, 1) > 0) {
    runtime::refuse_if_enforced("nz-side-of-1", runtime::ErrorCode::kOpsKernel,
                                runtime::kernel_failure(op.name, "aclnnMatmulWeightNz"), "sizes ",
                                sizes);
  }
}

}  // namespace

void check_rules(const Operator& op, const OperandInfo& info, const c10::IValue* arguments) {
  if (!(device::settings().card_rules || runtime::checking()) || RulesAlreadyChecked::active()) {
    return;
  }
  if (!op.fallback_name.empty() && runtime::holds("host-fallback")) {
    report_fallback(op);
  }
  if (!op.card.exists()) {
    return;
  }
  if (info.any_tiled()) {
    if (!op.card.aclop && (info.any_other_tiles || !op.takes_nz)) {
      refuse_tiles(op, arguments);
    }
    check_nz_weight(op, arguments);
  }
  if (info.highest_rank > kMaxAclnnRank && op.card.aclnn && !(info.aclop_path && op.card.aclop) &&
      op.overload != "_local_scalar_dense") {
    runtime::refuse_if_enforced("rank-above-8", runtime::ErrorCode::kOpsKernel, failure_of(op),
                                "rank ", info.highest_rank);
  }
  for (const auto& [rule, dtypes] : op.refusals) {
    if (const DtypeSet refused = dtypes & info.dtypes;
        refused != 0 && (runtime::checking() || rule->holds_on(device::settings().chip->series))) {
      const auto dtype = static_cast<c10::ScalarType>(std::countr_zero(refused));
      runtime::refuse_if_enforced(rule->id, runtime::ErrorCode::kOpsKernel, failure_of(op),
                                  "torch.", c10::getDtypeNames(dtype).first);
    }
  }
}

}  // namespace softnpu::launch
