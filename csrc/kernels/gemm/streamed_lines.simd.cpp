// Few rows times a right operand that lies along its columns.
#include "kernels/gemm/streamed.simd.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

constexpr int64_t kCachedFloats = 512 << 10;

// Rows of the right operand that are read in turn.
struct Lines {
  int64_t first;
  int64_t count;
  int64_t gap;
  int64_t ahead;  // the prefetch distance
};

// kRows rows of sums, kVectors wide, gain some scaled rows of the right operand.
template <int kRows, int kVectors, class T>
SOFTNPU_INLINE void add_lines(const float* left, int64_t left_stride, const T* right,
                              int64_t stride, const int64_t* offsets, const Lines& lines,
                              float* sums, int64_t sums_stride) {
  Vec tile[kRows][kVectors] = {};
  left += lines.first;
  right += lines.first * stride;
  for (int64_t k = 0; k < lines.count; ++k, left += lines.gap, right += lines.gap * stride) {
    Vec factors[kRows];
    SOFTNPU_UNROLL
    for (int row = 0; row < kRows; ++row) {
      factors[row] = splat(left[row * left_stride]);
    }
    SOFTNPU_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v * kLanes % 16 == 0) {
        __builtin_prefetch(right + offsets[v] + lines.ahead);
      }
      const Vec line = load(right + offsets[v]);
      SOFTNPU_UNROLL
      for (int row = 0; row < kRows; ++row) {
        add_product(tile[row][v], factors[row], line);
      }
    }
  }
  SOFTNPU_UNROLL
  for (int row = 0; row < kRows; ++row) {
    SOFTNPU_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* to = sums + row * sums_stride + v * kLanes;
      store(to, load(to) + tile[row][v]);
    }
  }
}

// The same for a row of such tiles. Inlined in its caller, it would spill registers.
template <int kRows, class T>
[[gnu::noinline]] void add_across(const float* left, int64_t left_stride, const T* right,
                                  int64_t stride, const int64_t* offsets, int64_t vectors,
                                  Lines lines, float* sums, int64_t sums_stride) {
  for (int64_t v = 0; v < vectors; v += 4) {
    add_lines<kRows, 4>(left, left_stride, right, stride, offsets + v, lines, sums + v * kLanes,
                        sums_stride);
  }
}

// With narrow vectors of narrow elements, distant lines pay only for what comes from memory.
template <class T>
bool prefers_neighbours(int64_t elements) {
  return kLanes < 16 && sizeof(T) < 4 && elements <= 2 * kCachedFloats;
}

template <class T>
void add_by_lines_of(const Slab& slab) {
  const Axis& across = slab.right.columns;
  const int64_t stride = slab.right.rows.stride;
  const int64_t depth = slab.block.rows;
  const int64_t vectors = ceil_div(slab.block.columns, kLanes);
  int64_t offsets[kLongSlabSide / kLanes];
  const int64_t early = list_vectors(across, slab.block.column, slab.block.columns, offsets);
  for (int64_t v = vectors; v % 4 != 0; ++v) {
    offsets[v] = offsets[vectors - 1];
  }
  const T* right = static_cast<const T*>(slab.right.data) + slab.block.row * stride;
  const auto add = [&](int64_t v, int64_t width, const Lines& lines) {
    for_each_group(slab.rows, [&](int64_t row, auto rows) {
      add_across<rows>(slab.left + row * slab.left_stride, slab.left_stride, right, stride,
                       offsets + v, width, lines, slab.sums + row * slab.sums_stride + v * kLanes,
                       slab.sums_stride);
    });
  };
  if (stride <= 4 * kLanes || across.tile != 0) {
    // Down a few narrow tiles, each a stream.
    constexpr int64_t kPiece = 128;
    int64_t v = 0;
    for (; slab.rows == 1 && v + kStreams <= vectors; v += kStreams) {
      for (int64_t k = 0; k < depth; k += kPiece) {
        add_lines<1, kStreams>(slab.left, 0, right, stride, offsets + v,
                               {k, lesser(kPiece, depth - k), 1, 32 * stride},
                               slab.sums + v * kLanes, 0);
      }
    }
    for (; v < vectors; v += 4) {
      for (int64_t k = 0; k < depth; k += kPiece) {
        add(v, 4, {k, lesser(kPiece, depth - k), 1, 32 * stride});
      }
    }
  } else if (slab.rows == 1 && !prefers_neighbours<T>(depth * stride)) {
    // Along a line from each of several runs of depth. Odd runs keep them out of each other's sets.
    const int64_t run = ceil_div(depth, kStreams) | 1;
    for (int64_t k = 0; k < run; ++k) {
      add(0, vectors, {k, ceil_div(depth - k, run), run, 128 / sizeof(T)});
    }
  } else {
    // Reads several lines at once. More lines save loads of sums; fewer suit uncached float32.
    const bool waits = sizeof(T) == 4 && (depth * stride > kCachedFloats || stride % 256 == 0);
    const int64_t count = waits ? 16 : 32;
    // Groups of rows take turns while the lines are in the first cache.
    const int64_t width = slab.rows <= kGroupRows ? vectors : 4;
    for (int64_t k = 0; k < depth; k += count) {
      const Lines lines{k, lesser(count, depth - k), 1, 128 / sizeof(T)};
      for (int64_t v = 0; v < vectors; v += width) {
        add(v, width, lines);
      }
    }
  }
  for (int64_t row = 0; early > 0 && row < slab.rows; ++row) {
    float* last = slab.sums + row * slab.sums_stride + (vectors - 1) * kLanes;
    store(last, load(last + early));
  }
}

}  // namespace

void add_by_lines(const Slab& slab) {
  with_operand_type(slab.right.type, [&]<class T>(T) { add_by_lines_of<T>(slab); });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
