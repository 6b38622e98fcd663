// int8 products on AVX-512 VNNI, which multiplies four times as many bytes a cycle as floats.
//
// The instruction multiplies unsigned bytes by signed ones. So packing adds 128 to the right
// operand, and each sum starts at -128 times the sum of its row of the left operand.
#include "kernels/gemm/tile.simd.h"
#include "kernels/scratch.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {

#if defined(SOFTNPU_VEC_AVX512)
namespace {

constexpr int64_t kLine = 64;  // bytes in a vector, and columns in a panel
constexpr int64_t kQuad = 4;   // steps of depth that one instruction takes
constexpr int64_t kBlockBytes = 256 << 10;
constexpr int64_t kLeastThreadedWork = 4 << 20;  // multiply-adds

// In assembly, because the file is built for processors that may lack the instruction.
SOFTNPU_INLINE void add_byte_dots(Bits& sum, Bits unsigned_bytes, Bits signed_bytes) {
  Bits held = sum;
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(held) : "v"(unsigned_bytes), "v"(signed_bytes));
  sum = held;
}

SOFTNPU_INLINE uint64_t first_bits(int64_t count) {
  return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << greater(count, 0)) - 1;
}

bool is_adjacent(const Axis& axis) { return axis.stride == 1 && axis.tile == 0; }

bool has_lines(const Axis& axis) {
  return axis.stride == 1 && (axis.tile == 0 || axis.tile == kLine / 2);
}

// Up to 64 neighbours along an axis that has_lines, from a multiple of 64 on.
class Line {
 public:
  Line(const Axis& axis, int64_t first, int64_t count)
      : start_(axis.offset(first)), jump_(axis.tile_stride), mask_(first_bits(count)) {}

  template <bool kTiled>
  SOFTNPU_INLINE __m512i read(const int8_t* from) const {
    from += start_;
    if constexpr (kTiled) {
      const __m256i low = _mm256_maskz_loadu_epi8(static_cast<uint32_t>(mask_), from);
      const __m256i high = _mm256_maskz_loadu_epi8(mask_ >> 32, from + jump_);
      return _mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(low), high, 1);
    } else {
      return _mm512_maskz_loadu_epi8(mask_, from);
    }
  }

  template <bool kTiled>
  SOFTNPU_INLINE void fetch(const int8_t* from) const {
    __builtin_prefetch(from + start_, 0, 2);
    if constexpr (kTiled) {
      __builtin_prefetch(from + start_ + jump_, 0, 2);
    }
  }

 private:
  int64_t start_;
  int64_t jump_;
  uint64_t mask_;
};

SOFTNPU_INLINE Bits made_unsigned(__m512i bytes) { return bits_as<Bits>(bytes) ^ 0x80808080U; }

SOFTNPU_INLINE void store_unsigned(int8_t* to, __m512i bytes) {
  store_raw(to, made_unsigned(bytes));
}

// A packed block is panels of 64 columns, each [depth / 4][64][4], with the depth in whole lines.
int8_t* packed_at(int8_t* packed, const Submatrix& block, int64_t k, int64_t column) {
  return packed + column / kLine * kLine * round_up(block.rows, kLine) + k * kLine +
         column % kLine * kQuad;
}

template <bool kTiled>
void pack_byte_rows(const Matrix& from, const Submatrix& block, int8_t* packed) {
  // The unpacking below works within quarters of a vector; this makes up for it.
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  const int64_t stride = from.rows.stride;
  const int8_t* first = static_cast<const int8_t*>(from.data) + block.row * stride;
  // Follow the memory: down a whole tile, or along a few rows at a time.
  const int64_t band = kTiled ? block.rows : 4 * kQuad;
  for (int64_t top = 0; top < block.rows; top += band) {
    for (int64_t column = 0; column < block.columns; column += kLine) {
      const Line line(from.columns, block.column + column, block.columns - column);
      int8_t* to = packed_at(packed, block, top, column);
      for (int64_t k = top; k < lesser(top + band, block.rows); k += kQuad, to += kQuad * kLine) {
        __m512i rows[kQuad];
        SOFTNPU_UNROLL
        for (int i = 0; i < kQuad; ++i) {
          // Rows past the end meet zeros of the left operand, so any row will do.
          const int8_t* row = first + lesser(k + i, block.rows - 1) * stride;
          line.fetch<kTiled>(row + (kTiled ? 32 : band) * stride);
          rows[i] = _mm512_maskz_permutexvar_epi32(0xffff, order, line.read<kTiled>(row));
        }
        const __m512i low01 = _mm512_unpacklo_epi8(rows[0], rows[1]);
        const __m512i low23 = _mm512_unpacklo_epi8(rows[2], rows[3]);
        const __m512i high01 = _mm512_unpackhi_epi8(rows[0], rows[1]);
        const __m512i high23 = _mm512_unpackhi_epi8(rows[2], rows[3]);
        store_unsigned(to, _mm512_unpacklo_epi16(low01, low23));
        store_unsigned(to + kLine, _mm512_unpackhi_epi16(low01, low23));
        store_unsigned(to + 2 * kLine, _mm512_unpacklo_epi16(high01, high23));
        store_unsigned(to + 3 * kLine, _mm512_unpackhi_epi16(high01, high23));
      }
    }
  }
}

template <bool kTiled>
void pack_byte_columns(const Matrix& from, const Submatrix& block, int8_t* packed) {
  const int64_t stride = from.columns.stride;
  const int8_t* first = static_cast<const int8_t*>(from.data) + block.column * stride;
  const int64_t band = kTiled ? block.columns : kLanes;
  for (int64_t left = 0; left < block.columns; left += band) {
    for (int64_t k = 0; k < block.rows; k += kLine) {
      const Line line(from.rows, block.row + k, block.rows - k);
      for (int64_t column = left; column < lesser(left + band, block.columns); column += kLanes) {
        Vec square[kLanes];
        SOFTNPU_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          const int8_t* source = first + lesser(column + i, block.columns - 1) * stride;
          line.fetch<kTiled>(source + (kTiled ? 32 : band) * stride);
          square[i] = bits_as<Vec>(line.read<kTiled>(source));
        }
        transpose(square);
        int8_t* to = packed_at(packed, block, k, column);
        SOFTNPU_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          store_unsigned(to + i * kQuad * kLine, bits_as<__m512i>(square[i]));
        }
      }
    }
  }
}

using Packer = void (*)(const Matrix& from, const Submatrix& block, int8_t* packed);

Packer packer_for(const Matrix& right) {
  if (has_lines(right.columns) && right.rows.tile == 0) {
    return right.columns.tile == 0 ? pack_byte_rows<false> : pack_byte_rows<true>;
  }
  if (has_lines(right.rows) && right.columns.tile == 0) {
    return right.rows.tile == 0 ? pack_byte_columns<false> : pack_byte_columns<true>;
  }
  return nullptr;
}

// Lets the shuffles of floats serve for sums of integers.
constexpr auto add_as_bits = [](Vec a, Vec b) {
  return bits_as<Vec>(bits_as<Bits>(a) + bits_as<Bits>(b));
};

// Copies a row with zeros up to a whole line, and returns where its sums start.
uint32_t pack_left_row(const Matrix& left, int64_t row, int64_t depth, int8_t* to) {
  const int8_t* from = static_cast<const int8_t*>(left.data) + left.rows.offset(row);
  if (!is_adjacent(left.columns)) {
    for (int64_t k = 0; k < depth; ++k) {
      to[k] = from[left.columns.offset(k)];
    }
    from = to;
  }
  Bits sums{};
  for (int64_t k = 0; k < depth; k += kLine) {
    const auto bytes = bits_as<Bits>(_mm512_maskz_loadu_epi8(first_bits(depth - k), from + k));
    store_raw(to + k, bytes);
    add_byte_dots(sums, Bits{} + 0x80808080U, bytes);
  }
  return -bits_as<Bits>(fold<1>(bits_as<Vec>(sums), add_as_bits))[0];
}

struct Tile {
  const int8_t* left;
  int64_t left_stride;
  const uint32_t* starts;  // null after the first block of depth, when `out` holds the sums so far
  const int8_t* right;
  int64_t depth;
  int32_t* out;
  int64_t out_stride;
  uint64_t columns;  // a bit for each that exists
};

template <int kRows>
[[gnu::noinline]] void multiply_tile(const Tile& tile) {
  Bits sums[kRows][kTileVectors];
  const int8_t* left = tile.left;
  const int8_t* right = tile.right;
  const int64_t stride = tile.left_stride;
  SOFTNPU_UNROLL
  for (int row = 0; row < kRows; ++row) {
    SOFTNPU_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      sums[row][v] = Bits{};
      __builtin_prefetch(tile.out + row * tile.out_stride + v * kLanes, 1);
    }
  }
  // GCC spills the sums if this loop is unrolled.
  for (const int8_t* end = left + tile.depth; left < end; left += kQuad, right += kQuad * kLine) {
    Bits line[kTileVectors];
    SOFTNPU_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      __builtin_prefetch(right + (6 * kQuad + v) * kLine);
      line[v] = load_raw<Bits>(right + v * kLine);
    }
    SOFTNPU_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Bits factors = Bits{} + load_raw<uint32_t>(left + row * stride);
      SOFTNPU_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        add_byte_dots(sums[row][v], line[v], factors);
      }
    }
  }
  SOFTNPU_UNROLL
  for (int row = 0; row < kRows; ++row) {
    SOFTNPU_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      int32_t* to = tile.out + row * tile.out_stride + v * kLanes;
      const auto mask = static_cast<__mmask16>(tile.columns >> v * kLanes);
      const Bits before = tile.starts != nullptr
                              ? Bits{} + tile.starts[row]
                              : bits_as<Bits>(_mm512_maskz_loadu_epi32(mask, to));
      _mm512_mask_storeu_epi32(to, mask, bits_as<__m512i>(before + sums[row][v]));
    }
  }
}

constexpr void (*kTiles[kTileRows])(const Tile&) = {multiply_tile<1>, multiply_tile<2>,
                                                    multiply_tile<3>, multiply_tile<4>,
                                                    multiply_tile<5>, multiply_tile<6>};

// The left operand of a share: its rows in whole lines, and where the sums of each start.
class PackedLeft {
 public:
  PackedLeft(const Gemm& p, int64_t item, const Submatrix& share)
      : stride_(round_up(p.depth, kLine) | kLine),  // odd lines spread over the cache
        scratch_(share.rows * (stride_ + sizeof(uint32_t))),
        starts_(reinterpret_cast<uint32_t*>(row(share.rows))) {
    for (int64_t i = 0; i < share.rows; ++i) {
      starts_[i] = pack_left_row(p.left.item(item), share.row + i, p.depth, row(i));
    }
  }

  int64_t stride() const { return stride_; }
  int8_t* row(int64_t index) const { return scratch_.as<int8_t>() + index * stride_; }
  const uint32_t* starts() const { return starts_; }

 private:
  int64_t stride_;
  Scratch scratch_;
  uint32_t* starts_;
};

constexpr int kDotColumns = 4;
constexpr int kDotRows = 4;

// sums[row] = the dot products of a packed row with four columns.
template <int kRows>
void take_dots(const int8_t* left, int64_t left_stride, const int8_t* const* columns, int64_t depth,
               int64_t ahead, Quad* out) {
  Bits sums[kRows][kDotColumns] = {};
  const auto step = [&](int64_t k, uint64_t mask) __attribute__((always_inline)) {
    SOFTNPU_UNROLL
    for (int i = 0; i < kDotColumns; ++i) {
      __builtin_prefetch(columns[i] + k + ahead);
      const Bits line = made_unsigned(_mm512_maskz_loadu_epi8(mask, columns[i] + k));
      SOFTNPU_UNROLL
      for (int row = 0; row < kRows; ++row) {
        add_byte_dots(sums[row][i], line, load_raw<Bits>(left + row * left_stride + k));
      }
    }
  };
  int64_t k = 0;
  for (; k + kLine <= depth; k += kLine) {
    step(k, ~uint64_t{0});
  }
  if (k < depth) {
    step(k, first_bits(depth - k));
  }
  SOFTNPU_UNROLL
  for (int row = 0; row < kRows; ++row) {
    Vec v[kDotColumns];
    SOFTNPU_UNROLL
    for (int i = 0; i < kDotColumns; ++i) {
      v[i] = bits_as<Vec>(sums[row][i]);
    }
    transpose_quads(v);
    const Vec totals =
        fold<4>(add_as_bits(add_as_bits(v[0], v[1]), add_as_bits(v[2], v[3])), add_as_bits);
    out[row] = __builtin_shufflevector(totals, totals, 0, 1, 2, 3);
  }
}

// For few rows, and columns that each lie in one piece, which are multiplied where they are.
void multiply_by_dots(const Gemm& p, int64_t item, const Submatrix& share) {
  constexpr decltype(&take_dots<1>) kDots[kDotRows] = {take_dots<1>, take_dots<2>, take_dots<3>,
                                                       take_dots<4>};
  const PackedLeft left(p, item, share);
  const int64_t stride = p.right.columns.stride;
  const int64_t end = share.column + share.columns;
  const auto* right = static_cast<const int8_t*>(p.right.item(item).data);
  auto* out = static_cast<uint32_t*>(p.out.item(item).data) + share.row * p.out.rows.stride;
  for (int64_t column = share.column; column < end; column += kDotColumns) {
    const int8_t* columns[kDotColumns];
    for (int i = 0; i < kDotColumns; ++i) {
      columns[i] = right + lesser(column + i, end - 1) * stride;
    }
    for (int64_t first = 0; first < share.rows; first += kDotRows) {
      const int64_t rows = lesser(kDotRows, share.rows - first);
      Quad sums[kDotRows];
      kDots[rows - 1](left.row(first), left.stride(), columns, p.depth, kDotColumns * stride, sums);
      for (int64_t row = first; row < first + rows; ++row) {
        for (int64_t i = 0; i < lesser(kDotColumns, end - column); ++i) {
          out[row * p.out.rows.stride + (column + i) * p.out.columns.stride] =
              left.starts()[row] + bits_as<uint32_t>(sums[row - first][i]);
        }
      }
    }
  }
}

void multiply_by_tiles(const Gemm& p, int64_t item, const Submatrix& share) {
  // With few rows the product is bound by memory, so blocks are long along the contiguous axis.
  const Packer pack_right = packer_for(p.right);
  const bool along_columns =
      pack_right == pack_byte_rows<false> || pack_right == pack_byte_columns<true>;
  const int64_t most_depth = share.rows > 24 ? 1024 : along_columns ? 128 : 4096;
  const int64_t most_columns = kBlockBytes / most_depth;

  const PackedLeft left(p, item, share);
  const Scratch scratch(kBlockBytes);
  auto* right = scratch.as<int8_t>();
  const int64_t out_stride = p.out.rows.stride;
  int32_t* out = static_cast<int32_t*>(p.out.item(item).data) + share.row * out_stride;
  const int64_t end = share.column + share.columns;
  for (int64_t column = share.column; column < end; column += most_columns) {
    for (int64_t k = 0; k < p.depth; k += most_depth) {
      const Submatrix block{k, column, lesser(most_depth, p.depth - k),
                            lesser(most_columns, end - column)};
      pack_right(p.right.item(item), block, right);
      for (int64_t row = 0; row < share.rows; row += kTileRows) {
        for (int64_t panel = 0; panel < block.columns; panel += kLine) {
          kTiles[lesser(kTileRows, share.rows - row) - 1](
              {left.row(row) + k, left.stride(), k == 0 ? left.starts() + row : nullptr,
               packed_at(right, block, 0, panel), block.rows,
               out + row * out_stride + column + panel, out_stride,
               first_bits(block.columns - panel)});
        }
      }
    }
  }
}

// A thread packs all that it reads, so the threads never wait for each other.
void share_out(const Gemm& p, void (*method)(const Gemm&, int64_t, const Submatrix&),
               const Cores& cores) {
  Cores team = cores;
  // Packing the right operand costs about as much as 16 rows.
  if (p.batch * (p.rows + 16) * p.columns * p.depth < kLeastThreadedWork) {
    team.threads = 1;
  }
  const int64_t parts = ceil_div(team.threads, p.batch);
  const int64_t columns = round_up(ceil_div(p.columns, p.rows > 4 * p.columns ? 1 : parts), kLine);
  const int64_t across = ceil_div(p.columns, columns);
  // The packed rows of a share stay within a few megabytes.
  const int64_t pieces = greater(parts / across, ceil_div(p.rows * p.depth, 32 * kBlockBytes));
  const int64_t rows = round_up(ceil_div(p.rows, pieces), kTileRows);
  const int64_t down = ceil_div(p.rows, rows);
  team.for_each(p.batch * down * across, [&](int64_t index) {
    const int64_t row = index / across % down * rows;
    const int64_t column = index % across * columns;
    method(p, index / (across * down),
           {row, column, lesser(rows, p.rows - row), lesser(columns, p.columns - column)});
  });
}

bool suits_dots(const Gemm& p) {
  // Tiles are 64 columns wide, and adding up the lanes of a dot product costs a few lines.
  const bool pays =
      p.rows <= kDotRows ? p.depth >= 2 * kLine : p.rows <= kFewRows && p.depth >= 4 * kLine;
  return is_adjacent(p.right.rows) && p.right.columns.tile == 0 && pays;
}

}  // namespace

bool multiply_with_vnni(const Gemm& p, const Cores& cores) {
  if (!__builtin_cpu_supports("avx512vnni") || p.out.columns.tile != 0 || p.out.rows.tile != 0 ||
      p.addend.data != nullptr) {
    return false;
  }
  const Gemm turned = p.transposed();
  // Scattered columns are gathered a byte at a time, which takes many rows to repay.
  if (suits_dots(turned) && p.columns < p.rows && (is_adjacent(p.right.rows) || p.rows >= kLine)) {
    share_out(turned, multiply_by_dots, cores);
  } else if (suits_dots(p)) {
    share_out(p, multiply_by_dots, cores);
  } else if (packer_for(p.right) != nullptr && (p.out.columns.stride == 1 || p.columns == 1) &&
             (p.columns > kFewRows || p.rows < kLine)) {
    share_out(p, multiply_by_tiles, cores);
  } else {
    return false;
  }
  return true;
}
#else
bool multiply_with_vnni(const Gemm&, const Cores&) { return false; }
#endif

}  // namespace softnpu::kernels::SOFTNPU_ISA
