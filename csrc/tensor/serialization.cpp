// A storage's descriptor in a checkpoint: keys such as "base_sizes_/2/3/" and "npu_format_/ND" in
// each tensor's metadata. The bytes beside them are always the logical buffer.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/safe_numerics.h>
#include <c10/util/strides.h>
#include <torch/csrc/jit/serialization/pickler_helper.h>

#include <bit>
#include <charconv>
#include <optional>

#include "base/text.h"
#include "compat/tensor.h"
#include "runtime/errors.h"
#include "runtime/options.h"
#include "tensor/tensors.h"

namespace softnpu::tensor {
namespace {

using Metadata = std::unordered_map<std::string, bool>;

constexpr std::string_view kBaseSizes = "base_sizes_/";
constexpr std::string_view kFormat = "npu_format_/";
constexpr std::string_view kTileWidth = "tile_width_/";  // ours, and only for a custom width

std::string key(std::string_view field, c10::IntArrayRef values) {
  std::string text(field);
  for (const int64_t value : values) {
    text += std::to_string(value) + "/";
  }
  return text;
}

std::optional<std::string_view> value_of(const Metadata& metadata, std::string_view field) {
  for (const auto& [text, present] : metadata) {
    if (present && text.starts_with(field)) {
      return std::string_view(text).substr(field.size());
    }
  }
  return std::nullopt;
}

c10::DimVector parse_sizes(std::string_view text) {
  c10::DimVector sizes;
  const char* const end = text.data() + text.size();
  for (const char* next = text.data(); next != end; ++next) {
    int64_t size = -1;
    next = std::from_chars(next, end, size).ptr;
    TORCH_CHECK(size >= 0 && next != end && *next == '/', "corrupt checkpoint: \"", text,
                "\" is not a list of base sizes",
                runtime::error_suffix(runtime::ErrorCode::kValue));
    sizes.push_back(size);
  }
  return sizes;
}

layout::Format parse_format(std::string_view name) {
  for (const layout::FormatName& format : layout::format_names()) {
    if (format.name == name) {
      return layout::format_from_id(format.id);
    }
  }
  TORCH_CHECK(false, "corrupt checkpoint: unknown format type: ", name,
              runtime::error_suffix(runtime::ErrorCode::kValue));
}

// A row of a tile has 256 bits.
int64_t parse_tile_width(std::string_view text) {
  const uint32_t width = parse_number<uint32_t>(text).value_or(0);
  TORCH_CHECK(std::has_single_bit(width) && width <= 256, "corrupt checkpoint: \"", text,
              "\" is not a tile width", runtime::error_suffix(runtime::ErrorCode::kValue));
  return width;
}

// Saturates, so that sizes which overflow compare as too large.
uint64_t bytes_in(c10::IntArrayRef sizes, uint64_t item_size) {
  uint64_t bytes = 0;
  const bool overflows =
      c10::safe_multiplies_u64(sizes, &bytes) || c10::mul_overflows(bytes, item_size, &bytes);
  return overflows ? UINT64_MAX : bytes;
}

Descriptor* descriptor_behind(const at::Tensor& tensor) {
  return tensor.has_storage() ? descriptor_of(storage_of(tensor)) : nullptr;
}

void describe(const at::Tensor& tensor, Metadata& metadata) {
  const Descriptor* actual = descriptor_behind(tensor);
  if (actual == nullptr) {
    return;
  }
  // The file counts in the tensor's elements. A stale descriptor, or view(dtype), counts in others.
  const size_t nbytes = logical_nbytes(storage_of(tensor));
  const Descriptor saved = bytes_in(actual->base_sizes, tensor.itemsize()) == nbytes
                               ? *actual
                               : described_as_flat(nbytes, tensor.itemsize());
  for (std::string text :
       {key(kBaseSizes, saved.base_sizes), key("storage_sizes_/", saved.base_sizes),
        key("base_strides_/", c10::contiguous_strides(saved.base_sizes)),
        c10::str("origin_format_/", layout::name_of(layout::base_of(saved.format))),
        c10::str(kFormat, layout::name_of(saved.format))}) {
    metadata.emplace(std::move(text), true);
  }
  if (layout::is_tiled(saved.format) && saved.c0 != 0) {
    metadata.emplace(c10::str(kTileWidth, saved.c0), true);
  }
}

// The storage object stays the same, so every tensor that shares it goes on sharing it.
void tile_in_place(const at::Tensor& tensor, const Descriptor& saved) {
  const c10::Storage& storage = storage_of(tensor);
  Descriptor& descriptor = *descriptor_of(storage);
  descriptor = described_by_rank(saved.base_sizes, tensor.itemsize());
  const at::Tensor whole = tensor_over(storage, tensor.dtype());
  compat::set_row_major(whole, saved.base_sizes);

  const layout::Format format =
      runtime::allowed_format(saved.format, saved.base_sizes, runtime::Request::kExplicit);
  if (!layout::is_tiled(format)) {
    descriptor.format = format;
    return;
  }
  const auto convert =
      c10::Dispatcher::singleton().findSchemaOrThrow("softnpu::convert_format", "");
  c10::Stack stack{whole, static_cast<int64_t>(format), saved.c0};
  convert.callBoxed(stack);

  const c10::Storage& tiled = storage_of(stack.front().toTensor());
  descriptor = *descriptor_of(tiled);
  storage.set_nbytes(tiled.nbytes());
  storage.set_data_ptr_noswap(std::move(tiled.mutable_data_ptr()));
}

void restore(const at::Tensor& tensor, Metadata& metadata) {
  Descriptor* descriptor = descriptor_behind(tensor);
  const auto format = value_of(metadata, kFormat);
  if (descriptor == nullptr || !format) {
    return;
  }
  const auto sizes = value_of(metadata, kBaseSizes);
  TORCH_CHECK(sizes, "corrupt checkpoint: a tensor in ", *format, " has no base sizes",
              runtime::error_suffix(runtime::ErrorCode::kValue));
  const auto width = value_of(metadata, kTileWidth);
  const Descriptor saved{parse_format(*format), parse_sizes(*sizes),
                         static_cast<int64_t>(tensor.itemsize()),
                         width ? parse_tile_width(*width) : 0};

  // Upstream saves plain descriptors even when they are stale, perhaps counting single bytes.
  const size_t nbytes = logical_nbytes(storage_of(tensor));
  const bool agrees = bytes_in(saved.base_sizes, tensor.itemsize()) == nbytes;
  const bool stale = !layout::is_tiled(saved.format) && bytes_in(saved.base_sizes, 1) <= nbytes;
  TORCH_CHECK(agrees || stale, "corrupt checkpoint: the format metadata describes ", *format,
              " with base sizes ", c10::IntArrayRef(saved.base_sizes), " of ", tensor.scalar_type(),
              ", but the storage has ", nbytes, " bytes",
              runtime::error_suffix(runtime::ErrorCode::kValue));

  if (!agrees || layout::is_tiled(descriptor->format)) {  // an earlier view has tiled it
    return;
  }
  if (layout::is_tiled(saved.format)) {
    tile_in_place(tensor, saved);
  } else {
    *descriptor = {saved.format, saved.base_sizes, saved.item_size};
  }
}

[[maybe_unused]] const bool kSerializationRegistered = [] {
  torch::jit::TensorBackendMetaRegistry(c10::kPrivateUse1, &describe, &restore);
  return true;
}();

}  // namespace
}  // namespace softnpu::tensor
