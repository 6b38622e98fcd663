#include "card/kernel_labels.h"

#include <algorithm>

#include "card/card_kernels.h"
#include "card/names.h"

namespace softnpu::card {
namespace {

// The first row that has a word of the operator's name decides. The rest is vector work.
constexpr std::pair<std::string_view, std::string_view> kCores[] = {
    {"MIX_AIC", "attention ffn"},
    {"AI_CORE", "mm bmm addmm baddbmm addbmm mv addmv matmul gmm linear convolution conv2d conv3d"},
};

std::string_view core_of(std::string_view family) {
  if (family.starts_with("upsample")) {  // its "linear" is no product
    return "AI_VECTOR_CORE";
  }
  for (const auto& [core, words] : kCores) {
    for (std::string_view rest = family; !rest.empty();) {
      const std::string_view word = rest.substr(0, rest.find('_'));
      if (!word.empty() && lists(words, word)) {
        return core;
      }
      rest.remove_prefix(std::min(rest.size(), word.size() + 1));
    }
  }
  return "AI_VECTOR_CORE";
}

}  // namespace

KernelLabel label_of(std::string_view op, KernelPath route, bool with_scalar) {
  if (route == KernelPath::kTransfer) {
    return {"MEMCPY", "MEMCPY", ""};
  }
  const std::string_view space = op.substr(0, op.find("::"));
  std::string_view overload = op.substr(std::min(op.size(), space.size() + 2));
  for (const std::string_view prefix : {"_npu_", "npu_"}) {
    overload.remove_prefix(overload.starts_with(prefix) ? prefix.size() : 0);
  }
  const std::string_view family = family_of(overload);
  const std::string type = aclnn_name(family, false).substr(std::string_view("aclnn").size());

  const std::string variant(overload.substr(overload.find('.') + 1));
  if (op.starts_with("softnpu::hccl.")) {
    return {"hcom_" + variant, "hcom_" + variant, "COMMUNICATION"};
  }
  if (op.starts_with("softnpu::compiled_kernel.")) {
    return {variant, type, "AI_VECTOR_CORE"};
  }
  if (route == KernelPath::kHostFallback) {
    return {std::string(op), type, "HOST_CPU"};
  }
  const bool aclnn = route == KernelPath::kAclnn && lists("aten npu", space);
  return {aclnn ? aclnn_name(overload, with_scalar) + '_' + type : type, type, core_of(family)};
}

}  // namespace softnpu::card
