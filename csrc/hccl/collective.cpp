#include "hccl/collective.h"

#include "hccl/staging.h"
#include "runtime/allocator.h"
#include "tensor/tensors.h"

namespace softnpu::hccl {
namespace {

using at::Tensor;
using enum Kind;

std::string dtype_of(const Tensor& tensor) {
  return std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

std::string listed(c10::IntArrayRef numbers) {
  std::string text;
  for (const int64_t number : numbers) {
    text += (text.empty() ? "" : ", ") + std::to_string(number);
  }
  return "[" + text + "]";
}

std::string layout_of(const Tensor& tensor) {
  if (tensor::is_tiled(tensor)) {
    return c10::str(" in ", layout::name_of(tensor::format_of(tensor)));
  }
  return tensor.is_contiguous() ? "" : " with strides " + listed(tensor.strides());
}

std::string shown(const std::vector<Tensor>& tensors, c10::IntArrayRef counts) {
  std::string text;
  for (const Tensor& tensor : tensors) {
    const bool strided = tensor.layout() == c10::kStrided && !tensor.is_nested();
    text += (text.empty() ? "" : ", ") + dtype_of(tensor) +
            (strided ? " " + listed(tensor.sizes()) + layout_of(tensor) : "");
  }
  return counts.empty() ? text : text + " in blocks of " + listed(counts) + " elements";
}

// Sizes that may differ among the ranks are checked by their routes instead.
std::string terms_of(const Collective& call) {
  std::string terms = has_root(call.kind) ? std::to_string(call.root) : "";
  terms += name_of(call.reduction);
  if (!is_physical(call.kind) && !is_transfer(call.kind) && call.input_counts.empty() &&
      call.output_counts.empty()) {
    return terms + dtype_of(call.first());
  }
  std::string previous;
  for (const Tensor& tensor : call.inputs.empty() ? call.outputs : call.inputs) {
    if (is_physical(call.kind) || is_transfer(call.kind)) {
      terms += dtype_of(tensor) + " " + std::to_string(tensor.numel());
    } else if (dtype_of(tensor) != previous) {
      terms += previous = dtype_of(tensor);
    }
    if (is_physical(call.kind) && is_whole_tiled(tensor)) {
      terms += layout_of(tensor) + listed(tensor::buffer_of(tensor).base_sizes);
    } else if (is_physical(call.kind) && tensor.is_non_overlapping_and_dense()) {
      terms += layout_of(tensor);
    }
  }
  return terms;
}

}  // namespace

std::string describe(const Collective& call) {
  std::string text(name_of(call.kind));
  if (call.kind == kBarrier) {
    return text;
  }
  const bool in_place = is_physical(call.kind) || is_transfer(call.kind);
  if (!call.inputs.empty()) {
    text += " of " + shown(call.inputs, call.input_counts);
  }
  if (!call.outputs.empty() && (call.inputs.empty() || !in_place)) {
    text += (in_place ? " of " : " into ") + shown(call.outputs, call.output_counts);
  }
  if (reduces(call.kind)) {
    text.append(" with ").append(name_of(call.reduction));
  }
  if (has_root(call.kind) || is_transfer(call.kind)) {
    text += call.kind == kSend ? " to rank " : call.kind == kReceive ? " from rank " : ", root ";
    text += std::to_string(call.root);
  }
  return text;
}

Claim claim_of(const Collective& call, std::span<const Exchange> exchanges) {
  return {is_transfer(call.kind) ? "transfer" : name_of(call.kind), terms_of(call), describe(call),
          runtime::ScratchScope::device(), exchanges};
}

}  // namespace softnpu::hccl
