// What the card's attention operators share: layouts, packed sequences and sparse modes. In each
// function `op` and `name` are the operator and the argument that an error names.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <vector>

#include "ops/heads.h"

namespace softnpu::ops {

// A layout spells a tensor's dimensions in capitals: B the batch, N the heads, S a sequence's rows
// or T those of all the packed sequences, D a head's columns, and H for N and D together.
inline bool is_packed(std::string_view layout) { return layout.find('T') != layout.npos; }

// A tensor's sizes as [B, N, S, D], with B = 1 if its layout has none. `heads` splits H, and is
// otherwise unused. It checks the rank, and that H divides.
c10::SymDimVector sizes_as_heads(std::string_view op, std::string_view name,
                                 const at::Tensor& tensor, std::string_view layout,
                                 const c10::SymInt& heads);

// The view with those sizes. It works on Meta tensors too.
at::Tensor view_as_heads(std::string_view op, std::string_view name, const at::Tensor& tensor,
                         std::string_view layout, const c10::SymInt& heads);

// The sizes that [B, N, S, D] has in a layout.
c10::SymDimVector sizes_in(std::string_view layout, c10::SymIntArrayRef sizes);

// The lengths of sequences from their cumulative ends, which must not fall or pass `rows`.
std::vector<int64_t> lengths_from_ends(std::string_view op, std::string_view name,
                                       c10::IntArrayRef ends, int64_t rows);

// The band that sparse_mode 0 to 4 keeps when there is a mask. Without one, attention is full.
kernels::Band band_of(int64_t sparse_mode, const kernels::Sequence& sequence, int64_t pre_tokens,
                      int64_t next_tokens);

// Modes 2 to 4 and 6 to 8 take a mask of fixed contents, which the kernel has no need to read.
inline bool takes_compressed_mask(int64_t sparse_mode) {
  return sparse_mode >= 2 && sparse_mode != 5;
}

// Raises unless the last two sizes are those of the mode's compressed mask, and any others are 1.
// It works on Meta tensors too.
void check_compressed_shape(std::string_view op, const at::Tensor& mask, int64_t sparse_mode);

// The card gives wrong numbers, silently, for these two mistakes. Here they warn. Both read the
// mask on the host.
void check_compressed_mask_values(std::string_view op, const at::Tensor& mask);
void check_pairs_outside_band(std::string_view op, const kernels::Attention& attention);

}  // namespace softnpu::ops
