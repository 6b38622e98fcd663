#include "kernels/conv/regions.simd.h"

#include "kernels/gemm/pack.simd.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

template <bool kWhole, class T>
SOFTNPU_INLINE void write_square(const float* from, int64_t from_stride, int64_t rows,
                                 int64_t columns, T* to, int64_t to_stride) {
  Vec square[kLanes];
  SOFTNPU_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    square[i] = kWhole || i < rows ? load(from + i * from_stride) : Vec{};
  }
  transpose(square);
  if constexpr (kWhole) {
    SOFTNPU_UNROLL
    for (int i = 0; i < kLanes; ++i, to += to_stride) {
      __builtin_prefetch(reinterpret_cast<char*>(to) + 256, 1);
      store(to, square[i]);
    }
  } else {
    for (int64_t i = 0; i < columns; ++i, to += to_stride) {
      store_first(to, square[i], rows);
    }
  }
}

template <class T>
void write_columns_as(const Panels sums, int64_t rows, int64_t columns, T* to, int64_t stride) {
  const int64_t height = lesser(kLanes, rows);
  for (int64_t column = 0; column < columns; column += kLanes, to += kLanes * stride) {
    const int64_t width = lesser(kLanes, columns - column);
    for (int64_t next = 0; next < rows; next += kLanes) {
      // The last square overlaps the one before, so that it stays inside the matrix.
      const int64_t row = lesser(next, rows - height);
      const float* from = sums.at(row, column);
      if (height == kLanes && width == kLanes) {
        write_square<true>(from, sums.row_stride, height, width, to + row, stride);
      } else {
        write_square<false>(from, sums.row_stride, height, width, to + row, stride);
      }
    }
  }
}

}  // namespace

void write_columns(const Panels& sums, int64_t rows, int64_t columns, const Matrix& to) {
  with_floating_type(to.type, [&]<class T>(T) {
    write_columns_as(sums, rows, columns, static_cast<T*>(to.data), to.columns.stride);
  });
}

void read_bias(const Convolution& c, const ConvolutionData& data, Range channels, float* to) {
  if (data.bias == nullptr) {
    std::memset(to, 0, sizeof(float) * round_up(channels.count, kLanes));
  } else {
    pack({const_cast<void*>(data.bias), c.type, {0}, {1}}, {0, channels.first, 1, channels.count},
         Panels::row_major(to, 0));
  }
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
