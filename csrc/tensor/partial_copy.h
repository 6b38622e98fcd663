// Copies that reach only some elements of a tensor, on the host or on a device, in any format.
// Another thread may be writing the rest. Like copy_elements(), they move bits.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace softnpu::tensor {

// Whether two indices may name one element, as after expand() or unfold().
bool may_overlap_itself(c10::IntArrayRef sizes, c10::IntArrayRef strides);

// Note [Slices]: a slice is what is left of a tensor once its `indexed` dimensions, in rising
// order, are fixed. Its position counts their coordinates row-major, and must be in range. Several
// slices lie in a row-major CPU tensor, one after the other.
at::Tensor read_slices(const at::Tensor& tensor, c10::IntArrayRef indexed,
                       std::span<const int64_t> positions);

// It skips a negative position. Of two slices for one position, the later wins.
void write_slices(const at::Tensor& tensor, c10::IntArrayRef indexed,
                  std::span<const int64_t> positions, const at::Tensor& slices);

// Writes the elements of `after` whose bits are not those in `before`. The two are plain CPU
// tensors with the same strides, and the sizes and dtype of `to`.
void write_changes(const at::Tensor& to, const at::Tensor& after, const at::Tensor& before);

}  // namespace softnpu::tensor
