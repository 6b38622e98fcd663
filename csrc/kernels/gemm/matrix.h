// A batch of matrices in memory, strided or tiled.
//
// The members are always inlined. See Note [No shared code in wide objects].
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/element.h"

namespace softnpu::kernels {

// Where the indices along one side lie, in elements. A tiled side jumps after every `tile` indices,
// as FRACTAL_NZ's columns do, or the pixels of one channel from image to image.
struct Axis {
  int64_t stride = 0;
  int64_t tile = 0;
  int64_t tile_stride = 0;

  [[gnu::always_inline]] constexpr int64_t offset(int64_t index) const {
    return tile == 0 ? index * stride : index / tile * tile_stride + index % tile * stride;
  }

  // How many of the `count` indices from `index` on come before the next jump.
  [[gnu::always_inline]] constexpr int64_t run(int64_t index, int64_t count) const {
    const int64_t left = tile == 0 ? count : tile - index % tile;
    return left < count ? left : count;
  }
};

// At most one side is tiled, and that side has stride 1.
struct Matrix {
  void* data = nullptr;
  Element type = Element::kFloat32;
  Axis rows;
  Axis columns;
  int64_t batch_stride = 0;

  [[gnu::always_inline]] constexpr Matrix transposed() const {
    return {data, type, columns, rows, batch_stride};
  }

  [[gnu::always_inline]] Matrix advanced(int64_t elements) const {
    return {static_cast<std::byte*>(data) + elements * size_of(type), type, rows, columns,
            batch_stride};
  }

  [[gnu::always_inline]] Matrix item(int64_t index) const { return advanced(index * batch_stride); }
};

// A rectangle of a matrix.
struct Submatrix {
  int64_t row = 0;
  int64_t column = 0;
  int64_t rows = 0;
  int64_t columns = 0;

  [[gnu::always_inline]] constexpr Submatrix transposed() const {
    return {column, row, columns, rows};
  }
};

}  // namespace softnpu::kernels
