#include "launch/aclop.h"

#include "card/copy_strategy.h"
#include "runtime/options.h"
#include "runtime/profiler_events.h"
#include "tensor/tensors.h"

namespace softnpu::launch {
namespace {

using layout::Format;

const at::Tensor* first_input(const OpInfo& op, const c10::IValue* arguments) {
  for (size_t position = 0; position < op.argument_count; ++position) {
    const c10::IValue& argument = arguments[position];
    if (argument.isTensor() && argument.toTensor().defined() &&
        argument.toTensor().is_privateuseone()) {
      return &argument.toTensor();
    }
  }
  return nullptr;
}

std::optional<Format> convolution_format(const at::Tensor& input) {
  if (input.dim() == 5) {
    return Format::kNDC1HWC0;
  }
  return input.dim() == 4 && input.scalar_type() == c10::kHalf ? std::optional(Format::kNC1HWC0)
                                                               : std::nullopt;
}

}  // namespace

void prepare_inputs(const OpInfo& op, const c10::IValue* arguments) {
  const bool records = runtime::profiling();
  for (const OpInfo::Operand& operand : op.operands) {
    for_each_tensor(arguments[operand.position], [&](const at::Tensor& tensor) {
      tensor::Descriptor* descriptor = tensor::descriptor_of(tensor::storage_of(tensor));
      if (descriptor == nullptr || !(records || tensor.is_contiguous())) {
        return;
      }
      const card::InputTreatment treatment =
          card::treatment_of_input(tensor::buffer_of(tensor), tensor::view_of(tensor),
                                   runtime::combines_views(!tensor.is_contiguous()));
      if (records) {
        runtime::record_events(treatment.events);
      }
      if (treatment.redescribes) {
        *descriptor = tensor::described_by_rank(tensor.sizes(), tensor.itemsize());
        descriptor->format = layout::fit(Format::kND, tensor.sizes());
      }
    });
  }
}

ResultFormats::ResultFormats(const OpInfo& op, const c10::IValue* arguments) {
  const at::Tensor* input = first_input(op, arguments);
  if (input == nullptr || !op.card.aclop) {
    return;
  }
  const auto argument = [&](const char* name) -> const c10::IValue& {
    return arguments[*op.schema.argumentIndexWithName(name)];
  };
  const auto wish = [](std::optional<Format> format) {
    return format ? std::optional(Wish{*format}) : std::nullopt;
  };
  const std::string_view family = card::family_of(op.overload);
  if (op.handle.hasTag(at::Tag::pointwise) || op.is(Trait::kKeepsFormat)) {
    wishes_[0] = {tensor::format_of(*input)};
  }
  if (family == "max_pool2d_with_indices") {
    wishes_[1] = {Format::kNC1HWC0, /*gated=*/false};
  } else if (family == "max_pool3d_with_indices") {
    wishes_[0] = {Format::kNDC1HWC0};
  } else if (family == "convolution" || family == "_convolution") {
    wishes_[0] = wish(convolution_format(*input));
  } else if (family == "convolution_backward") {
    wishes_[0] = wish(convolution_format(*input));
    if (input->dim() == 4 && argument("groups").toInt() == 1) {
      wishes_[1] = {tensor::format_of(argument("weight").toTensor())};
    }
  } else if ((family == "mm" || family == "bmm") && input->scalar_type() == c10::kHalf &&
             !runtime::mm_bmm_format_nd()) {
    wishes_[0] = {Format::kFractalNZ, /*gated=*/false};
  }
}

layout::Format ResultFormats::of(size_t index, const at::Tensor& result) const {
  if (index >= wishes_.size() || !wishes_[index]) {
    return layout::by_rank(result.dim());
  }
  const auto [format, gated] = *wishes_[index];
  return gated ? result_format(format, result.sizes(), result.scalar_type())
               : layout::fit(format, result.sizes());
}

layout::Format result_format(layout::Format format, c10::IntArrayRef sizes, c10::ScalarType dtype) {
  if (dtype == c10::kDouble || !layout::holds_rank(layout::fit(format, sizes), sizes.size())) {
    format = layout::base_of(format);
  }
  return runtime::allowed_format(format, sizes, runtime::Request::kImplicit);
}

}  // namespace softnpu::launch
