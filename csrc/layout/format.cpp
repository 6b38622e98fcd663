#include "layout/format.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

#include "layout/tiling.h"

namespace softnpu::layout {
namespace {

// Note [A format is a row]: `axes` names the logical axes, and `order` lists the physical ones,
// outermost first. An axis that also appears there in lower case is padded and split: the capital
// counts its tiles and the small letter runs inside one. The last tile is C0 wide and any other 16.
// Letters with no comma between them are one dimension of the storage shape. B is all leading axes.
struct FormatRow {
  Format format;
  std::string_view name;
  Format base;
  std::string_view axes = {};
  std::string_view order = {};
  int64_t c0 = 16;
  int64_t c0_for_bytes = c0;
  std::string_view name_in_errors = name;
};

constexpr int64_t kTileHeight = 16;
constexpr std::string_view kNzOrder = "B,K,M,m,k";

using enum Format;
constexpr auto kFormats = std::to_array<FormatRow>({
    {kNCHW, "NCHW", kNCHW},
    {kNHWC, "NHWC", kNHWC},
    {kND, "ND", kND},
    {kNC1HWC0, "NC1HWC0", kNCHW, "NCHW", "N,C,H,W,c"},
    {kFractalZ, "FRACTAL_Z", kNCHW, "NCHW", "CHW,N,n,c"},
    {kNDHWC, "NDHWC", kNCDHW, "NCDHW", "N,D,H,W,C"},
    {kFractalNZ, "FRACTAL_NZ", kND, "BMK", kNzOrder, 16, 32},
    {kNCDHW, "NCDHW", kNCDHW},
    {kNDC1HWC0, "NDC1HWC0", kNCDHW, "NCDHW", "N,D,C,H,W,c"},
    {kFractalZ3D, "FRACTAL_Z_3D", kNCDHW, "NCDHW", "DCHW,N,n,c", 16, 16, "FZ_3D"},
    {kFractalNZC0_16, "FRACTAL_NZ_C0_16", kND, "BMK", kNzOrder, 16},
    {kFractalNZC0_32, "FRACTAL_NZ_C0_32", kND, "BMK", kNzOrder, 32},
    {kFractalNZC0_2, "FRACTAL_NZ_C0_2", kND, "BMK", kNzOrder, 2},
    {kFractalNZC0_4, "FRACTAL_NZ_C0_4", kND, "BMK", kNzOrder, 4},
    {kFractalNZC0_8, "FRACTAL_NZ_C0_8", kND, "BMK", kNzOrder, 8},
});

constexpr auto kNamesWithoutStorage = std::to_array<FormatName>(
    {{-1, "UNDEFINED"}, {12, "NC1HWC0_C04"}, {16, "HWCN"}, {35, "NC"}, {47, "NCL"}});

const FormatRow& row_with_id(int64_t id) {
  for (const FormatRow& row : kFormats) {
    if (static_cast<int64_t>(row.format) == id) {
      return row;
    }
  }
  throw std::runtime_error("unknown format type: " + std::to_string(id));
}

const FormatRow& row_of(Format format) { return row_with_id(static_cast<int64_t>(format)); }

std::string text_of(Dims sizes) {
  std::string text;
  for (const int64_t size : sizes) {
    text += (text.empty() ? "" : ", ") + std::to_string(size);
  }
  return "[" + text + "]";
}

int64_t checked_product(int64_t a, int64_t b, const Buffer& buffer) {
  int64_t product = 0;
  if (a < 0 || b < 0) {
    throw std::runtime_error("a storage cannot have the negative sizes " +
                             text_of(buffer.base_sizes));
  }
  if (__builtin_mul_overflow(a, b, &product)) {
    throw std::runtime_error(
        "Storage size calculation overflowed with sizes=" + text_of(buffer.base_sizes) +
        " in format " + std::string(name_of(buffer.format)));
  }
  return product;
}

int64_t checked_product(int64_t first, Dims sizes, const Buffer& buffer) {
  int64_t product = std::ranges::count(sizes, 0) > 0 ? 0 : first;
  for (const int64_t size : sizes) {
    product = checked_product(product, size, buffer);
  }
  return product;
}

Dims batch_sizes(Dims sizes) { return sizes.first(std::max<size_t>(sizes.size(), 2) - 2); }

// The base sizes, read as the axes that the format names.
std::array<int64_t, 5> axis_sizes(const FormatRow& row, const Buffer& buffer) {
  Dims sizes = buffer.base_sizes;
  std::array<int64_t, 5> result = {1, 1, 1, 1, 1};
  if (row.base == kND) {
    result[0] = checked_product(1, batch_sizes(sizes), buffer);
    sizes = sizes.subspan(batch_sizes(sizes).size());
  } else if (!holds_rank(row.format, sizes.size())) {
    throw std::runtime_error("dim (" + text_of(sizes) + ") cannot convert to " +
                             std::string(row.name_in_errors) + ": " + std::string(row.name) +
                             " takes " + (row.base == kNCHW ? "at most 4" : "5") +
                             " dimensions, got " + std::to_string(sizes.size()));
  }
  // With fewer sizes than axes, the sizes start at the second axis.
  std::ranges::copy(sizes, result.begin() + (sizes.size() < row.axes.size() ? 1 : 0));
  return result;
}

bool is_inner(char letter) { return letter >= 'a'; }

int axis_index(const FormatRow& row, char letter) {
  return static_cast<int>(
      row.axes.find(is_inner(letter) ? static_cast<char>(letter - 'a' + 'A') : letter));
}

int64_t tile_width(const FormatRow& row, const Buffer& buffer) {
  if (buffer.c0 > 0) {
    return buffer.c0;
  }
  return buffer.item_size == 1 ? row.c0_for_bytes : row.c0;
}

}  // namespace

std::vector<FormatName> format_names() {
  std::vector<FormatName> names(kNamesWithoutStorage.begin(), kNamesWithoutStorage.end());
  for (const FormatRow& row : kFormats) {
    names.push_back({static_cast<int>(row.format), row.name});
  }
  std::ranges::sort(names, {}, &FormatName::id);
  return names;
}

Format format_from_id(int64_t id) { return row_with_id(id).format; }

std::string_view name_of(Format format) { return row_of(format).name; }

Format base_of(Format format) { return row_of(format).base; }

bool is_nz(Format format) { return row_of(format).order == kNzOrder; }

Format fit(Format requested, Dims sizes) {
  const size_t rank = sizes.size();
  if (requested == kND || requested == kNCHW || requested == kNCDHW) {
    return rank == 5 && requested != kNCDHW ? kND : by_rank(rank);
  }
  const bool is_one_element = rank == 1 && sizes[0] == 1;
  if (rank == 0 || (requested == kFractalNZ && rank < 2) ||
      (is_one_element && base_of(requested) == kND)) {
    return kND;
  }
  return requested;
}

bool holds_rank(Format format, size_t rank) {
  const Format base = base_of(format);
  return !is_tiled(format) || base == kND || (base == kNCHW ? rank <= 4 : rank == 5);
}

Tiling tiling_of(const Buffer& buffer) {
  const FormatRow& row = row_of(buffer.format);
  const std::array<int64_t, 5> sizes = axis_sizes(row, buffer);
  checked_product(buffer.item_size, buffer.base_sizes, buffer);
  Tiling tiling;
  for (size_t axis = 0; axis < row.axes.size(); ++axis) {
    tiling.push_back({sizes.at(axis), 1, 0, 0});
  }
  int64_t stride = std::ranges::count(sizes, 0) > 0 ? 0 : buffer.item_size;
  for (auto letter = row.order.rbegin(); letter != row.order.rend(); ++letter) {
    if (*letter == ',') {
      continue;
    }
    TiledAxis& axis = tiling[axis_index(row, *letter)];
    if (is_inner(*letter)) {
      axis.tile = letter == row.order.rbegin() ? tile_width(row, buffer) : kTileHeight;
      axis.inner_stride = stride;
    } else {
      axis.tile_stride = stride;
    }
    stride = checked_product(stride, is_inner(*letter) ? axis.tile : axis.tiles(), buffer);
  }
  return tiling;
}

std::vector<int64_t> storage_sizes(const Buffer& buffer) {
  if (!is_tiled(buffer.format)) {
    checked_product(buffer.item_size, buffer.base_sizes, buffer);
    return {buffer.base_sizes.begin(), buffer.base_sizes.end()};
  }
  const FormatRow& row = row_of(buffer.format);
  const Tiling tiling = tiling_of(buffer);
  std::string_view order = row.order;
  std::vector<int64_t> sizes;
  if (order.starts_with("B,")) {
    const Dims batch = batch_sizes(buffer.base_sizes);
    sizes.assign(batch.begin(), batch.end());
    order.remove_prefix(2);
  }
  sizes.push_back(1);
  for (const char letter : order) {
    if (letter == ',') {
      sizes.push_back(1);
      continue;
    }
    const TiledAxis& axis = tiling[axis_index(row, letter)];
    sizes.back() =
        checked_product(sizes.back(), is_inner(letter) ? axis.tile : axis.tiles(), buffer);
  }
  return sizes;
}

}  // namespace softnpu::layout
