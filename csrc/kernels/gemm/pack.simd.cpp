#include "kernels/gemm/pack.simd.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// Walks along an axis without dividing.
class Cursor {
 public:
  Cursor(const Axis& axis, int64_t index)
      : axis_(axis), offset_(axis.offset(index)), run_(axis.run(index, INT64_MAX)) {}

  int64_t offset() const { return offset_; }
  int64_t run() const { return run_; }

  // `count` is at most run().
  void advance(int64_t count) {
    offset_ += count * axis_.stride;
    run_ -= count;
    if (run_ == 0) {
      offset_ += axis_.tile_stride - axis_.tile * axis_.stride;
      run_ = axis_.tile;
    }
  }

 private:
  Axis axis_;
  int64_t offset_;
  int64_t run_;
};

// Rows at one stride, whose columns may be strided or tiled.
template <class T>
void pack_rows(const T* from, int64_t stride, int64_t rows, Cursor cursor, bool adjacent,
               int64_t columns, const Panels to) {
  for (int64_t column = 0; column < columns;) {
    float* target = to.at(0, column);
    const int64_t run = adjacent ? lesser(cursor.run(), columns - column) : 0;
    const T* source = from + cursor.offset();
    if (run >= 2 * kLanes && column % (2 * kLanes) == 0) {
      for (int64_t row = 0; row < rows; ++row, source += stride, target += to.row_stride) {
        store(target, load(source));
        store(target + kLanes, load(source + kLanes));
      }
      cursor.advance(2 * kLanes);
      column += 2 * kLanes;
      continue;
    }
    const int64_t count = lesser(kLanes, columns - column);
    if (run >= count) {
      for (int64_t row = 0; row < rows; ++row, source += stride, target += to.row_stride) {
        store(target, count == kLanes ? load(source) : load_first(source, count));
      }
      cursor.advance(count);
    } else {
      int64_t offsets[kLanes];
      for (int64_t lane = 0; lane < count; ++lane, cursor.advance(1)) {
        offsets[lane] = cursor.offset();
      }
      for (int64_t row = 0; row < rows; ++row, target += to.row_stride) {
        T lanes[kLanes] = {};
        for (int64_t lane = 0; lane < count; ++lane) {
          lanes[lane] = from[row * stride + offsets[lane]];
        }
        store(target, load(lanes));
      }
    }
    column += kLanes;
  }
}

template <class T>
[[gnu::noinline]] void transpose_edge(const T* from, int64_t stride, int64_t rows, int64_t columns,
                                      float* to, int64_t to_stride) {
  Vec square[kLanes];
  SOFTNPU_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    square[i] = i < columns ? load_first(from + i * stride, rows) : Vec{};
  }
  transpose(square);
  SOFTNPU_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i < rows) {
      store(to + i * to_stride, square[i]);
    }
  }
}

// Columns at one stride, whose rows are adjacent.
template <class T>
void pack_columns(const T* from, int64_t stride, int64_t rows, int64_t columns, const Panels to) {
  for (int64_t column = 0; column < columns; column += kLanes) {
    const int64_t width = lesser(kLanes, columns - column);
    for (int64_t next = 0; next < rows; next += kLanes) {
      // The last square overlaps the one before, so that it stays inside the matrix.
      const int64_t row = greater(0, lesser(next, rows - kLanes));
      const T* source = from + column * stride + row;
      float* target = to.at(row, column);
      if (width < kLanes || rows < kLanes) {
        transpose_edge(source, stride, lesser(rows, kLanes), width, target, to.row_stride);
        continue;
      }
      Vec square[kLanes];
      SOFTNPU_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        square[i] = load(source + i * stride);
      }
      transpose(square);
      SOFTNPU_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        store(target + i * to.row_stride, square[i]);
      }
    }
  }
}

template <class T>
void pack_as(const Matrix& from, const Submatrix& block, Panels to) {
  const bool adjacent = from.columns.stride == 1;
  const bool transposing = !adjacent && from.rows.stride == 1;
  // Follow the memory: along a few long rows at a time, or down the whole of narrow ones.
  const bool narrow = from.rows.stride <= greater(from.columns.tile, 64);
  const int64_t most_rows = transposing || narrow ? block.rows : 8;
  const T* data = static_cast<const T*>(from.data);
  const Cursor columns(from.columns, block.column);
  Cursor rows(from.rows, block.row);
  for (int64_t row = 0; row < block.rows;) {
    const int64_t count = lesser(lesser(rows.run(), most_rows), block.rows - row);
    if (transposing) {
      pack_columns(data + rows.offset() + columns.offset(), from.columns.stride, count,
                   block.columns, to);
    } else {
      pack_rows(data + rows.offset(), from.rows.stride, count, columns, adjacent, block.columns,
                to);
    }
    rows.advance(count);
    to.data += count * to.row_stride;
    row += count;
  }
}

}  // namespace

void pack(const Matrix& from, const Submatrix& block, const Panels& to) {
  with_operand_type(from.type, [&]<class T>(T) { pack_as<T>(from, block, to); });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
