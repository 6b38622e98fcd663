// Few rows times columns that each lie along the depth.
#include "kernels/gemm/streamed.simd.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr int64_t kBytesAhead = 512;
constexpr int64_t kTile = 16;

struct DotSteps {
  const int64_t* offsets;
  int64_t whole;  // vectors
  bool has_tail;
  int64_t early;
  Ints tail_lanes;
  int64_t ahead;  // the prefetch distance
};

// Dot products of kRows rows with four columns. If kTiled, those are neighbours in a tile.
template <int kRows, bool kTiled, class T>
SOFTNPU_INLINE void add_dots(const float* left, int64_t left_stride, const T* const* columns,
                             const DotSteps& steps, float* sums, int64_t sums_stride) {
  Vec dots[kRows][4] = {};
  const auto column = [&](int64_t i) { return kTiled ? columns[0] + i * kTile : columns[i]; };
  const auto step = [&](const float* factors, int64_t offset, auto clean) {
    Vec lines[kRows];
    SOFTNPU_UNROLL
    for (int row = 0; row < kRows; ++row) {
      lines[row] = clean(load(factors + row * left_stride));
    }
    SOFTNPU_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Vec values = clean(load(column(i) + offset));
      SOFTNPU_UNROLL
      for (int row = 0; row < kRows; ++row) {
        add_product(dots[row][i], lines[row], values);
      }
    }
  };
  const auto as_it_is = [](Vec value) { return value; };
  // Sixteen elements are adjacent even in tiles.
  constexpr int64_t kAdjacent = 16 / kLanes;
  int64_t v = 0;
  for (; v + kAdjacent <= steps.whole; v += kAdjacent) {
    const int64_t offset = steps.offsets[v];
    SOFTNPU_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (!kTiled) {
        __builtin_prefetch(columns[i] + offset + steps.ahead);
      }
    }
    SOFTNPU_UNROLL
    for (int i = 0; i < kAdjacent; ++i) {
      step(left + (v + i) * kLanes, offset + i * kLanes, as_it_is);
    }
  }
  for (; v < steps.whole; ++v) {
    step(left + v * kLanes, steps.offsets[v], as_it_is);
  }
  if (steps.has_tail) {
    step(left + steps.whole * kLanes - steps.early, steps.offsets[steps.whole],
         [&](Vec value) { return keep(value, steps.tail_lanes); });
  }
  SOFTNPU_UNROLL
  for (int row = 0; row < kRows; ++row) {
    float* to = sums + row * sums_stride;
    store_raw(to, load_raw<Quad>(to) + sums_of_lanes(dots[row]));
  }
}

// For any right operand whose depth is adjacent.
template <class T, bool kTiled = false>
[[gnu::noinline]] void add_by_any_dots(const Slab& slab) {
  const Axis& down = slab.right.rows;
  const int64_t stride = slab.right.columns.stride;
  // Each tile of depth is a stream of its own, and the hardware follows only so many.
  const int64_t most_depth = down.tile == 0 ? kSlabSide : 8 * down.tile;
  int64_t offsets[kSlabSide / kLanes];
  for (int64_t k = 0; k < slab.block.rows; k += most_depth) {
    const int64_t depth = lesser(most_depth, slab.block.rows - k);
    const int64_t early = list_vectors(down, slab.block.row + k, depth, offsets);
    const auto tail = static_cast<int32_t>(depth % kLanes);
    const Ints lanes = lane_numbers() - static_cast<int32_t>(early);
    const DotSteps steps{offsets,   depth / kLanes, tail > 0, early, (lanes >= 0) & (lanes < tail),
                         4 * stride};
    const T* first = static_cast<const T*>(slab.right.data) + slab.block.column * stride;
    for (int64_t column = 0; column < slab.block.columns; column += 4) {
      const T* columns[4];
      for (int i = 0; i < 4; ++i) {
        columns[i] = first + lesser(column + i, slab.block.columns - 1) * stride;
      }
      for_each_group(slab.rows, [&](int64_t row, auto rows) {
        add_dots<rows, kTiled>(slab.left + row * slab.left_stride + k, slab.left_stride, columns,
                               steps, slab.sums + row * slab.sums_stride + column,
                               slab.sums_stride);
      });
    }
  }
}

// One row, and columns without tiles in kStreams equal runs.
template <class T>
void add_by_distant_dots(const Slab& slab) {
  constexpr int64_t kStep = lesser(kLineBytes / sizeof(T), 4 * kLanes);
  const int64_t depth = slab.block.rows;
  const int64_t run = slab.block.columns / kStreams;
  const int64_t gap = run * slab.right.columns.stride;
  const T* first = slab.corner<T>();
  for (int64_t column = 0; column < run; ++column, first += slab.right.columns.stride) {
    Vec dots[kStreams] = {};
    const auto for_each_stream = [&](int64_t k, const auto& body) __attribute__((always_inline)) {
      const T* at = first + k;
      SOFTNPU_UNROLL
      for (int i = 0; i < kStreams; ++i, at += gap) {
        keep_in_one_register(at);
        body(dots[i], at);
      }
    };
    int64_t k = 0;
    for (; k + kStep <= depth; k += kStep) {
      Vec factors[kStep / kLanes];
      SOFTNPU_UNROLL
      for (int v = 0; v < kStep / kLanes; ++v) {
        factors[v] = load(slab.left + k + v * kLanes);
      }
      for_each_stream(k, [&](Vec& dot, const T* at) __attribute__((always_inline)) {
        __builtin_prefetch(reinterpret_cast<const char*>(at) + kBytesAhead);
        SOFTNPU_UNROLL
        for (int v = 0; v < kStep / kLanes; ++v) {
          add_product(dot, factors[v], load(at + v * kLanes));
        }
      });
    }
    for (; k < depth; k += kLanes) {
      const Vec factors = load(slab.left + k);
      for_each_stream(k, [&](Vec& dot, const T* at) __attribute__((always_inline)) {
        add_product(dot, factors, load_first(at, lesser(kLanes, depth - k)));
      });
    }
    SOFTNPU_UNROLL
    for (int i = 0; i < kStreams; i += 4) {
      const Quad sums = sums_of_lanes(dots + i);
      SOFTNPU_UNROLL
      for (int j = 0; j < 4; ++j) {
        slab.sums[(i + j) * run + column] += sums[j];
      }
    }
  }
}

#if defined(SOFTNPU_VEC_AVX512)

constexpr int kQuads = kLanes / 4;

SOFTNPU_INLINE Vec load_quad_into_all(const float* from) {
  return _mm512_maskz_broadcast_f32x4(0xffff, load_raw<__m128>(from));
}

// Quad i of vector j becomes quad j of vector i.
template <int kApart = 1>
SOFTNPU_INLINE void exchange_quads(Vec* v) {
  if constexpr (kApart < kQuads) {
    SOFTNPU_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      if ((i & kApart) == 0) {
        const Vec low = shuffle<picks::zip_blocks<4 * kApart, 0>>(v[i], v[i + kApart]);
        v[i + kApart] = shuffle<picks::zip_blocks<4 * kApart, 1>>(v[i], v[i + kApart]);
        v[i] = low;
      }
    }
    exchange_quads<2 * kApart>(v);
  }
}

// Vector i gets the i-th four elements of each of kQuads neighbouring columns of a tile.
template <class T>
SOFTNPU_INLINE void load_quads(const T* from, Vec* v) {
  if constexpr (sizeof(T) == 2) {
    // Before they are widened, there are half as many vectors to shuffle.
    using Fours = uint64_t __attribute__((vector_size(64)));
    const auto a = load_raw<Fours>(from);
    const auto b = load_raw<Fours>(from + 2 * kTile);
    if constexpr (std::is_same_v<T, BFloat16>) {
      const auto low = bits_as<__m512i>(__builtin_shufflevector(a, b, 0, 1, 4, 5, 8, 9, 12, 13));
      const auto high = bits_as<__m512i>(__builtin_shufflevector(a, b, 2, 3, 6, 7, 10, 11, 14, 15));
      v[0] = bits_as<Vec>(_mm512_unpacklo_epi16(__m512i{}, low));
      v[1] = bits_as<Vec>(_mm512_unpackhi_epi16(__m512i{}, low));
      v[2] = bits_as<Vec>(_mm512_unpacklo_epi16(__m512i{}, high));
      v[3] = bits_as<Vec>(_mm512_unpackhi_epi16(__m512i{}, high));
    } else {
      const auto widened = [](auto fours) { return load(reinterpret_cast<const T*>(&fours)); };
      v[0] = widened(__builtin_shufflevector(a, b, 0, 4, 8, 12));
      v[1] = widened(__builtin_shufflevector(a, b, 1, 5, 9, 13));
      v[2] = widened(__builtin_shufflevector(a, b, 2, 6, 10, 14));
      v[3] = widened(__builtin_shufflevector(a, b, 3, 7, 11, 15));
    }
    return;
  }
  SOFTNPU_UNROLL
  for (int i = 0; i < kQuads; ++i) {
    v[i] = load(from + i * kTile);
  }
  exchange_quads(v);
}

SOFTNPU_INLINE Vec sums_of_pairs(Vec a, Vec b) {
  return shuffle<picks::every_other<0>>(a, b) + shuffle<picks::every_other<1>>(a, b);
}

// Dot products of kRows rows with 2 * kQuads columns, over a few tiles. Each has only four lanes,
// because adding up a whole vector's would cost a third as much as so short a product.
template <int kRows, class T>
[[gnu::noinline]] void add_quad_dots(const float* left, int64_t left_stride, const T* right,
                                     int64_t tile_stride, int64_t tiles, float* sums,
                                     int64_t sums_stride) {
  Vec dots[kRows][2] = {};
  for (; tiles > 0; --tiles, left += kTile, right += tile_stride) {
    SOFTNPU_UNROLL
    for (int k = 0; k < kTile; k += kLanes) {
      Vec values[2][kQuads];
      load_quads(right + k, values[0]);
      load_quads(right + kQuads * kTile + k, values[1]);
      // Fetches are spread over the rows, since a burst of them stalls.
      const float* line = left + k;
      SOFTNPU_UNROLL
      for (int row = 0; row < kRows; ++row, line += left_stride) {
        keep_in_one_register(line);
        SOFTNPU_UNROLL
        for (size_t i = row * kLineBytes; k == 0 && i < sizeof(T) * 2 * kQuads * kTile;
             i += kRows * kLineBytes) {
          __builtin_prefetch(reinterpret_cast<const char*>(right) + kBytesAhead + i);
        }
        SOFTNPU_UNROLL
        for (int64_t quad = 0; quad < kQuads; ++quad) {
          const Vec factors = load_quad_into_all(line + 4 * quad);
          add_product(dots[row][0], factors, values[0][quad]);
          add_product(dots[row][1], factors, values[1][quad]);
        }
      }
    }
  }
  using Half = float __attribute__((vector_size(2 * kLanes)));
  SOFTNPU_UNROLL
  for (int row = 0; row < kRows; ++row, sums += sums_stride) {
    const Vec pairs = sums_of_pairs(dots[row][0], dots[row][1]);
    const Vec totals = sums_of_pairs(pairs, pairs);
    store_raw(sums, load_raw<Half>(sums) + load_raw<Half>(&totals));
  }
}

// Whole tiles of FRACTAL_NZ's depth, and a multiple of 2 * kQuads columns.
template <class T>
void add_by_tiled_dots(const Slab& slab) {
  // Each tile is a stream. More rows need some of the cache for themselves.
  const int64_t most_tiles = slab.rows == 1 ? kStreams : 8;
  const int64_t tiles = slab.block.rows / kTile;
  const int64_t tile_stride = slab.right.rows.tile_stride;
  for (int64_t tile = 0; tile < tiles; tile += most_tiles) {
    const T* right = slab.corner<T>() + tile * tile_stride;
    for (int64_t column = 0; column < slab.block.columns; column += 2 * kQuads) {
      for_each_group<kRegisters / 4>(slab.rows, [&](int64_t row, auto rows) {
        add_quad_dots<rows>(slab.left + row * slab.left_stride + tile * kTile, slab.left_stride,
                            right + column * kTile, tile_stride, lesser(most_tiles, tiles - tile),
                            slab.sums + row * slab.sums_stride + column, slab.sums_stride);
      });
    }
  }
}

#else

// Narrower vectors have few enough lanes to add up, and shuffles would cost more than they save.
template <class T>
void add_by_tiled_dots(const Slab& slab) {
  add_by_any_dots<T, true>(slab);
}

#endif

// The commonest layouts have kernels of their own for all but the edges. Returns what they took.
template <class T>
Submatrix add_inner_dots(const Slab& slab) {
  const Submatrix& all = slab.block;
  Submatrix inner;
  if (slab.right.rows.tile == 0 && slab.rows == 1 && all.columns >= kStreams) {
    // Odd runs keep the streams out of each other's cache sets.
    inner = {0, 0, all.rows, ((all.columns / kStreams - 1) | 1) * kStreams};
    add_by_distant_dots<T>(slab.part(inner));
  } else if constexpr (sizeof(T) > 1) {
    if (slab.right.rows.tile == kTile && slab.right.columns.stride == kTile) {
      // The edge below it is added four columns at a time, and must not reach past it.
      constexpr int64_t kGrain = greater(4, kLanes / 2);
      inner = {0, 0, all.rows - all.rows % kTile, all.columns - all.columns % kGrain};
      add_by_tiled_dots<T>(slab.part(inner));
    }
  }
  return inner;
}

}  // namespace

void add_by_dots(const Slab& slab) {
  with_operand_type(slab.right.type, [&]<class T>(T) {
    const Submatrix& all = slab.block;
    const Submatrix inner = add_inner_dots<T>(slab);
    for (const Submatrix& edge :
         {Submatrix{inner.rows, 0, all.rows - inner.rows, inner.columns},
          Submatrix{0, inner.columns, all.rows, all.columns - inner.columns}}) {
      if (edge.columns > 0) {
        add_by_any_dots<T>(slab.part(edge));
      }
    }
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
