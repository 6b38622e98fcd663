// Storage formats: what each is called, which family it is in, and how large it makes a buffer.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace softnpu::layout {

using Dims = std::span<const int64_t>;

// The values are the card's ids. The table in format.cpp says which exist: a format needs an
// enumerator only if code refers to it.
enum class Format : int8_t {
  kNCHW = 0,
  kNHWC = 1,
  kND = 2,
  kNC1HWC0 = 3,
  kFractalZ = 4,
  kNDHWC = 27,
  kFractalNZ = 29,
  kNCDHW = 30,
  kNDC1HWC0 = 32,
  kFractalZ3D = 33,
  kFractalNZC0_16 = 50,
  kFractalNZC0_32 = 51,
  kFractalNZC0_2 = 52,
  kFractalNZC0_4 = 53,
  kFractalNZC0_8 = 54,
};

// Note [The logical buffer]: a storage stands for its base sizes flattened row-major. Sizes,
// strides and offsets address that buffer; the format says where each element of it really lies.
// In a plain format the two are the same, and base_sizes may be stale.
struct Buffer {
  Format format = Format::kND;
  Dims base_sizes;
  int64_t item_size = 1;
  int64_t c0 = 0;  // the tile width, if a cast chose another than the format's own
};

// A tensor's window on a logical buffer. Its item size may differ from the buffer's.
struct View {
  Dims sizes;
  Dims strides;
  int64_t offset = 0;
  int64_t item_size = 1;
};

struct FormatName {
  int id;
  std::string_view name;
};

// Every member of torch_npu.Format, including those that no storage can have.
std::vector<FormatName> format_names();

// Throws std::runtime_error ("unknown format type: <id>") unless a storage can have it.
Format format_from_id(int64_t id);

std::string_view name_of(Format format);
Format base_of(Format format);

constexpr bool is_tiled(Format format) {
  return format != Format::kND && format != Format::kNCHW && format != Format::kNHWC &&
         format != Format::kNCDHW;
}

// FRACTAL_NZ with any tile width: the only tiled layout that matmul kernels read in place.
bool is_nz(Format format);

// The default format of a new storage.
constexpr Format by_rank(size_t rank) {
  if (rank == 4) {
    return Format::kNCHW;
  }
  return rank == 5 ? Format::kNCDHW : Format::kND;
}

// The format that the card gives a storage of these sizes when asked for `requested`.
Format fit(Format requested, Dims sizes);

bool holds_rank(Format format, size_t rank);

// The shape of the physical buffer, padding included. Throws std::runtime_error, naming the sizes,
// if the format cannot hold their rank or the byte count overflows.
std::vector<int64_t> storage_sizes(const Buffer& buffer);

}  // namespace softnpu::layout
