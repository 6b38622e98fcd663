// Asking for a tensor's format, and allocating in one.
#include "ops/npu/format/format_api.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <torch/library.h>

#include "compat/dispatch.h"
#include "compat/tensor.h"
#include "ops/aten/factories.h"
#include "ops/declare/declaration.h"
#include "runtime/errors.h"
#include "runtime/options.h"
#include "tensor/keep_alive.h"
#include "tensor/tensors.h"

namespace softnpu::ops {
namespace {

using layout::Format;
using runtime::ErrorCode;

npu::Values get_npu_format(const npu::Call& call) {
  const at::Tensor& input = call.tensor("input");
  check_on_npu("get_npu_format", "input", input);
  return {static_cast<int64_t>(tensor::format_of(input))};
}

std::vector<int64_t> base_sizes(const at::Tensor& input) {
  check_on_npu("base_sizes", "input", input);
  const layout::Dims sizes = tensor::buffer_of(input).base_sizes;
  return {sizes.begin(), sizes.end()};
}

npu::Values get_storage_size(const npu::Call& call) {
  const at::Tensor& input = call.tensor("input");
  check_on_npu("get_storage_size", "input", input);
  return {c10::multiply_integers(layout::storage_sizes(tensor::buffer_of(input)))};
}

at::Tensor physical_bytes(const at::Tensor& input) {
  TORCH_CHECK(has_device_memory(input) && !compat::is_zero_tensor(input),
              "physical_bytes: the tensor has no npu memory");
  at::Tensor bytes = tensor::physical_bytes(input.storage());
  tensor::keep_alive(bytes.storage(), input.storage());
  return bytes;
}

at::Tensor allocate_in(const char* op, c10::IntArrayRef sizes, const c10::TensorOptions& options,
                       int64_t format_id, bool gated) {
  TORCH_CHECK(options.device().is_privateuseone(), op, ": the device must be npu, got ",
              options.device(), runtime::error_suffix(ErrorCode::kOpsParameter));
  TORCH_CHECK(options.layout() == c10::kStrided, op, ": the layout must be strided, got ",
              options.layout(), runtime::error_suffix(ErrorCode::kOpsParameter));
  const c10::DeviceIndex device = device_to_allocate_on(op, options);
  compat::check_sizes(sizes);
  const Format wanted = layout::format_from_id(format_id);
  const Format format = gated ? runtime::allowed_format(wanted, sizes, runtime::Request::kExplicit)
                              : runtime::fitted_format(wanted, sizes);
  TORCH_CHECK(format != Format::kNHWC || sizes.size() == 4, op, ": NHWC needs 4 dimensions, got ",
              sizes, runtime::error_suffix(ErrorCode::kOpsParameter));
  TORCH_CHECK(format != Format::kFractalNZC0_8, op, ": ", layout::name_of(format), " (", format_id,
              ") cannot be allocated, only cast to",
              runtime::error_suffix(ErrorCode::kOpsUnsupported));
  if (compat::inside_trace()) {  // a graph has no formats, and would keep ours as a constant
    return at::empty(sizes, options);
  }
  return tensor::empty_on(device, sizes, options.dtype(), format);
}

npu::Values allocate_as_asked(const npu::Call& call, const char* op, bool gated) {
  const c10::TensorOptions options = options_of(
      call["dtype"].toOptional<c10::ScalarType>(), call["layout"].toOptional<c10::Layout>(),
      call["device"].toOptional<c10::Device>(), call["pin_memory"].toOptional<bool>());
  return {allocate_in(op, call.integers("size"), options, call.integer("acl_format"), gated)};
}

npu::Values empty_with_format(const npu::Call& call) {
  const int64_t alignment = call.integer_or("base_addr_aligned_kb", 0);
  TORCH_CHECK(alignment >= 0, "empty_with_format: base_addr_aligned_kb cannot be negative, got ",
              alignment, runtime::error_suffix(ErrorCode::kOpsValue));
  return allocate_as_asked(call, "empty_with_format", /*gated=*/false);
}

npu::Values unsafe_empty_with_format(const npu::Call& call) {
  return allocate_as_asked(call, "unsafe_empty_with_format", !call.flag("keep_format"));
}

const npu::Declarations kFormatApiOperators = {
    {.name = "get_npu_format", .composite = get_npu_format, .modes = "see [formats](formats.md)"},
    {.name = "get_storage_size",
     .composite = get_storage_size,
     .modes = "in elements, padding included"},
    {.name = "empty_with_format",
     .composite = empty_with_format,
     .modes = "whatever `allow_internal_format` says"},
    {.name = "unsafe_empty_with_format",
     .composite = unsafe_empty_with_format,
     .modes = "heeds `allow_internal_format` unless `keep_format`"},
};

}  // namespace

void check_on_npu(const char* op, const char* argument, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.device().is_privateuseone(), op, ": Expected NPU tensor for '", argument,
              "', got one on ", tensor.device(), runtime::error_suffix(ErrorCode::kOpsParameter));
}

bool has_device_memory(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor::storage_of(tensor);
  return storage && storage.device().is_privateuseone() &&
         !tensor.key_set().has_all(c10::python_ks) &&
         !tensor.key_set().has(c10::DispatchKey::Functionalize);
}

TORCH_LIBRARY_FRAGMENT(softnpu, m) {
  m.def("is_tiled(Tensor input) -> bool",
        [](const at::Tensor& input) { return tensor::is_tiled(input); });
  m.def("base_sizes(Tensor input) -> int[]", TORCH_FN(base_sizes));
  m.def("physical_bytes(Tensor input) -> Tensor", TORCH_FN(physical_bytes));
}

}  // namespace softnpu::ops
