#include "ops/npu/attention/attention_layouts.h"

#include <algorithm>
#include <cstring>

#include "runtime/errors.h"
#include "runtime/launch_context.h"
#include "runtime/violation.h"

namespace softnpu::ops {
namespace {

using c10::SymInt;
using kernels::Band;

constexpr int64_t kCompressedSide = 2048;
constexpr int64_t kPrefixRows = 1024;  // that mode 6 appends

enum Place { kBatch, kHeads, kRows, kColumns };

// H stands in the place of D here.
Place place_of(char letter) {
  if (letter == 'B') {
    return kBatch;
  }
  if (letter == 'N') {
    return kHeads;
  }
  return letter == 'S' || letter == 'T' ? kRows : kColumns;
}

template <class... Words>
void check(bool holds, std::string_view op, std::string_view name, const Words&... words) {
  TORCH_CHECK(holds, op, ": '", name, "' ", words...,
              runtime::error_suffix(runtime::ErrorCode::kOpsParameter));
}

// Whether the mask keeps any of a row's columns from `begin` to `end`.
bool keeps_any(const uint8_t* row, int64_t stride, int64_t begin, int64_t end) {
  if (stride == 1) {
    return begin < end && std::memchr(row + begin, 0, end - begin) != nullptr;
  }
  for (int64_t column = begin; column < end; ++column) {
    if (row[column * stride] == 0) {
      return true;
    }
  }
  return false;
}

bool keeps_pairs_outside_band(const kernels::Heads& mask, const uint8_t* corner,
                              const kernels::Sequence& sequence) {
  const int64_t stride = mask.columns.stride;
  corner += sequence.mask_row * mask.row_stride + sequence.mask_column * stride;
  for (int64_t query = 0; query < sequence.queries; ++query) {
    const uint8_t* row = corner + query * mask.row_stride;
    const int64_t begin = std::min(query - sequence.band.behind, sequence.keys);
    const int64_t end = std::max(query + sequence.band.ahead + 1, sequence.prefix);
    if (keeps_any(row, stride, 0, begin) || keeps_any(row, stride, end, sequence.keys)) {
      return true;
    }
  }
  return false;
}

}  // namespace

c10::SymDimVector sizes_as_heads(std::string_view op, std::string_view name,
                                 const at::Tensor& tensor, std::string_view layout,
                                 const SymInt& heads) {
  check(tensor.dim() == std::ssize(layout), op, name, "must have ", layout.size(),
        " dimensions in the layout ", layout, ", got sizes ", tensor.sym_sizes());
  c10::SymDimVector sizes(4, SymInt(1));
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    sizes[place_of(layout[dim])] = tensor.sym_size(dim);
  }
  if (layout.ends_with('H')) {
    check(heads > 0 && sizes[kColumns] % heads == 0, op, name, "must have a last size that ", heads,
          " heads divide, got sizes ", tensor.sym_sizes());
    sizes[kHeads] = heads;
    sizes[kColumns] /= heads;
  }
  return sizes;
}

at::Tensor view_as_heads(std::string_view op, std::string_view name, const at::Tensor& tensor,
                         std::string_view layout, const SymInt& heads) {
  const c10::SymDimVector sizes = sizes_as_heads(op, name, tensor, layout, heads);
  c10::SymDimVector strides(4, SymInt(0));
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    strides[place_of(layout[dim])] = tensor.sym_stride(dim);
  }
  if (layout.ends_with('H')) {
    strides[kHeads] = sizes[kColumns] * strides[kColumns];
  }
  return tensor.as_strided_symint(sizes, strides);
}

c10::SymDimVector sizes_in(std::string_view layout, c10::SymIntArrayRef sizes) {
  c10::SymDimVector laid_out;
  for (const char letter : layout) {
    laid_out.push_back(letter == 'H' ? sizes[kHeads] * sizes[kColumns] : sizes[place_of(letter)]);
  }
  return laid_out;
}

std::vector<int64_t> lengths_from_ends(std::string_view op, std::string_view name,
                                       c10::IntArrayRef ends, int64_t rows) {
  std::vector<int64_t> lengths;
  lengths.reserve(ends.size());
  int64_t start = 0;
  for (const int64_t end : ends) {
    check(end >= start && end <= rows, op, name,
          "holds the cumulative ends of the sequences, so entry ", lengths.size(),
          " must be between ", start, " and the ", rows, " rows, got ", end);
    lengths.push_back(end - start);
    start = end;
  }
  return lengths;
}

Band band_of(int64_t sparse_mode, const kernels::Sequence& sequence, int64_t pre_tokens,
             int64_t next_tokens) {
  const int64_t behind = std::clamp(pre_tokens, -Band::kUnbounded, Band::kUnbounded);
  const int64_t ahead = std::clamp(next_tokens, -Band::kUnbounded, Band::kUnbounded);
  const int64_t shift = sequence.keys - sequence.queries;
  switch (sparse_mode) {
    case 0:
      return {behind, ahead};
    case 2:
      return {.ahead = 0};
    case 3:
      return {.ahead = shift};
    case 4:
      return {behind - shift, ahead + shift};
    default:
      return {};
  }
}

void check_compressed_shape(std::string_view op, const at::Tensor& mask, int64_t sparse_mode) {
  const int64_t rows = kCompressedSide + (sparse_mode == 6 ? kPrefixRows : 0);
  check(mask.dim() >= 2 && mask.sym_size(-2) == rows && mask.sym_size(-1) == kCompressedSide &&
            mask.sym_numel() == rows * kCompressedSide,
        op, "atten_mask", "must be the compressed mask of sizes [", rows, ", ", kCompressedSide,
        "] with sparse_mode ", sparse_mode, ", whatever the lengths, got sizes ", mask.sym_sizes());
}

void check_compressed_mask_values(std::string_view op, const at::Tensor& mask) {
  if (runtime::launch_context.trial_run) {
    return;
  }
  const kernels::Heads array = heads_of(mask);
  const auto hides = [&](int64_t row, int64_t column) {
    return static_cast<const uint8_t*>(
               array.data)[row * array.row_stride + column * array.columns.stride] != 0;
  };
  // Reading all 4 MB would take longer than many a call. A wrong mask is wrong at these edges too.
  for (const int64_t row : {0, 1, 15, 127, 1024, 2046}) {
    if (hides(row, 0) || hides(row, row) || !hides(row, row + 1) ||
        !hides(row, kCompressedSide - 1)) {
      runtime::violation("mask-against-sparse-mode", {.op = op, .argument = "atten_mask"},
                         "is compressed, so it must be True strictly above the diagonal and False "
                         "elsewhere, and row ",
                         row, " is not");
      return;
    }
  }
}

void check_pairs_outside_band(std::string_view op, const kernels::Attention& attention) {
  if (runtime::launch_context.trial_run) {
    return;
  }
  const kernels::Heads& mask = attention.mask;
  const int64_t heads = mask.head_stride == 0 ? 1 : attention.heads;
  for (int64_t item = 0; item < std::ssize(attention.sequences) && mask.data != nullptr; ++item) {
    for (int64_t head = 0; head < heads; ++head) {
      const auto* corner = static_cast<const uint8_t*>(mask.data) + item * mask.item_stride +
                           head * mask.head_stride;
      if (keeps_pairs_outside_band(mask, corner, attention.sequences[item])) {
        runtime::violation("mask-against-sparse-mode", {.op = op, .argument = "atten_mask"},
                           "keeps pairs outside the band that sparse_mode and its token counts "
                           "give. They are left out here, and the card skips only some");
        return;
      }
    }
  }
}

}  // namespace softnpu::ops
