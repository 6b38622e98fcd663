// Products with enough rows to pay for packing. A thread packs only what it reads itself, so the
// threads never wait for each other.
#include "kernels/gemm/pack.simd.h"
#include "kernels/gemm/prefetch.simd.h"
#include "kernels/gemm/share.simd.h"
#include "kernels/scratch.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// About what the caches hold.
constexpr int64_t kFirstCacheFloats = 8 << 10;
constexpr int64_t kSecondCacheFloats = 256 << 10;
// A packed block of the right operand stays in the second-level cache.
constexpr int64_t kBlockFloats = 80 * 1024;
constexpr int64_t kBlockDepth = 256;
static_assert(kBlockDepth <= kFastRowStride);
constexpr int64_t kMostBlockColumns = 512;
// Rows of the left operand that are taken at a time: whole tiles and whole vectors.
constexpr int64_t kBandRows = 48;
// Bounds the sums that are kept from one block of depth to the next.
constexpr int64_t kMostRows = 32 * kBandRows;
// Only hosts with AVX-512 have a second-level cache with room for the next block too.
constexpr bool kFetchesNextBlock = kLanes == 16;
// Below this depth a tile ends too soon for prefetching to pay.
constexpr int64_t kLeastFetchingDepth = 32;
// Keeps rows out of each other's cache sets.
constexpr int64_t kRowPadding = 16;

// The size of the fewest equal parts, in whole grains, that are no larger than `most`.
constexpr int64_t even_part(int64_t size, int64_t most, int64_t grain) {
  return round_up(size <= most ? size : ceil_div(size, ceil_div(size, most)), grain);
}

// Whether the micro-kernel can read or write these columns where they lie.
bool are_plain_floats(const Matrix& matrix, const Submatrix& block) {
  return matrix.type == Element::kFloat32 && matrix.rows.tile == 0 && matrix.columns.stride == 1 &&
         matrix.columns.run(block.column, block.columns) == block.columns;
}

Panels panels_at(const Matrix& matrix, int64_t item, const Submatrix& block) {
  return Panels::row_major(static_cast<float*>(matrix.item(item).data) +
                               block.row * matrix.rows.stride + matrix.columns.offset(block.column),
                           matrix.rows.stride);
}

// A block of the result, and the part of the depth that is added to it.
struct Pass {
  int64_t item;
  Submatrix block;
  int64_t k;
  int64_t depth;

  Submatrix of_left() const { return {block.row, k, block.rows, depth}; }
  Submatrix of_right() const { return {k, block.column, depth, block.columns}; }
  // Its rows from `row` on, as many as are taken at a time.
  Pass band(int64_t row) const {
    return {item,
            {block.row + row, block.column, lesser(kBandRows, block.rows - row), block.columns},
            k,
            depth};
  }
};

class PackedShare {
 public:
  PackedShare(const Gemm& problem, const Share& share)
      : problem_(problem),
        share_(share),
        right_in_place_(needs_no_packing(problem_)),
        depth_(lesser(share.depth, even_part(share.depth, kBlockDepth, 16))),
        columns_(even_part(share.block.columns, most_columns(), kTileColumns)),
        rows_(one_pass() ? share.block.rows : even_part(share.block.rows, kMostRows, kTileRows)),
        sums_stride_(columns_ + kRowPadding),
        scratch_(sizeof(float) * (depth_ * columns_ + kBandRows * kFastRowStride +
                                  (one_pass() ? kBandRows : rows_) * sums_stride_)),
        right_(scratch_.floats()),
        band_(right_ + depth_ * columns_),
        sums_(band_ + kBandRows * kFastRowStride) {}

  void compute() {
    for (Pass pass = pass_at(share_.first_item, 0, 0, 0); pass.item < share_.end_item;) {
      const Pass next = pass_after(pass);
      add(pass, next);
      pass = next;
    }
  }

 private:
  int64_t most_columns() const {
    // A shallow product waits for its stores, which are fastest along whole rows.
    const int64_t wide =
        problem_.out.type == Element::kFloat32 ? 4 * kFirstCacheFloats / (depth_ + 8) : 0;
    return lesser(greater(kMostBlockColumns, wide), kBlockFloats / depth_) / kTileColumns *
           kTileColumns;
  }

  bool one_pass() const { return depth_ == share_.depth; }
  bool is_first(const Pass& pass) const { return pass.k == share_.first_k; }
  bool is_last(const Pass& pass) const {
    return pass.k + pass.depth == share_.first_k + share_.depth;
  }

  // From the share's corner.
  Pass pass_at(int64_t item, int64_t row, int64_t column, int64_t k) const {
    const Submatrix& all = share_.block;
    int64_t columns = lesser(columns_, all.columns - column);
    // A last panel that ends within a vector has to be packed, so it gets a pass of its own.
    if (right_in_place_ && columns % kLanes != 0 && columns > kTileColumns) {
      columns -= columns % kTileColumns;
    }
    return {item,
            {all.row + row, all.column + column, lesser(rows_, all.rows - row), columns},
            share_.first_k + k,
            lesser(depth_, share_.depth - k)};
  }

  Pass pass_after(const Pass& pass) const {
    const Submatrix& all = share_.block;
    const int64_t row = pass.block.row - all.row;
    const int64_t column = pass.block.column - all.column;
    if (!is_last(pass)) {
      return pass_at(pass.item, row, column, pass.k - share_.first_k + depth_);
    }
    if (column + pass.block.columns < all.columns) {
      return pass_at(pass.item, row, column + pass.block.columns, 0);
    }
    return row + rows_ < all.rows ? pass_at(pass.item, row + rows_, 0, 0)
                                  : pass_at(pass.item + 1, 0, 0, 0);
  }

  // Whether the micro-kernel itself can finish a block of the result.
  bool writes_directly(const Submatrix& block) const {
    return share_.partial == nullptr && problem_.alpha == 1 &&
           are_plain_floats(problem_.out, block) &&
           (problem_.addend.data == nullptr ||
            (problem_.beta == 1 && are_plain_floats(problem_.addend, block)));
  }

  Scalars read_left(const Pass& band) const {
    const Matrix& left = problem_.left;
    const Submatrix block = band.of_left();
    if (are_plain_floats(left, block)) {
      return {panels_at(left, band.item, block).data, left.rows.stride};
    }
    // Transposing pays only if several packed panels use it.
    if (left.rows.stride == 1 && left.columns.stride != 1 &&
        (right_in_place_ || columns_ <= kTileColumns)) {
      const Matrix turned = left.transposed();
      if (are_plain_floats(turned, block.transposed()) &&
          depth_ * turned.rows.stride <= 2 * kFirstCacheFloats) {
        return {panels_at(turned, band.item, block.transposed()).data, 1, turned.rows.stride};
      }
      pack(turned.item(band.item), block.transposed(), Panels::row_major(band_, kBandRows));
      return {band_, 1, kBandRows};
    }
    pack(left.item(band.item), block, Panels::row_major(band_, kFastRowStride));
    return {band_, kFastRowStride};
  }

  // Lists what the band after `row` will touch, and in the last few bands the next block too.
  void plan_ahead(const Pass& pass, int64_t row, const Pass& next, bool direct) {
    const bool has_next = next.item < share_.end_item;
    if (kFetchesNextBlock && has_next &&
        row == greater(0, ceil_div(pass.block.rows, kBandRows) - 4) * kBandRows) {
      ahead_.add(problem_.right.item(next.item), next.of_right());
    }
    const bool more = row + kBandRows < pass.block.rows;
    if (!more && !has_next) {
      return;
    }
    const Pass band = more ? pass.band(row + kBandRows) : next.band(0);
    if (!direct && is_last(band) && share_.partial == nullptr) {
      ahead_.add(problem_.out.item(band.item), band.block);
    }
    ahead_.add(problem_.left.item(band.item), band.of_left());
  }

  Panels read_right(const Pass& pass) const {
    if (right_in_place_ && pass.block.columns % kLanes == 0) {
      return panels_at(problem_.right, pass.item, pass.of_right());
    }
    // A narrow panel has no gaps, which would leave it only some of the cache's sets.
    Panels packed = Panels::packed(right_, pass.depth);
    packed.row_stride = lesser(kTileColumns, round_up(pass.block.columns, kLanes));
    pack(problem_.right.item(pass.item), pass.of_right(), packed);
    return packed;
  }

  void add(const Pass& pass, const Pass& next) {
    const Panels right = read_right(pass);
    const bool direct = writes_directly(pass.block);
    const bool fetches =
        !right_in_place_ && pass.block.columns >= kTileColumns && pass.depth >= kLeastFetchingDepth;
    ahead_.clear();
    for (int64_t row = 0; row < pass.block.rows; row += kBandRows) {
      const Pass band = pass.band(row);
      const Scalars left = read_left(band);
      if (fetches) {
        plan_ahead(pass, row, next, direct);
      }
      // Over more than one pass, the result's own rows would crowd each other out of the cache.
      const Panels sums =
          Panels::row_major(one_pass() ? sums_ : sums_ + row * sums_stride_, sums_stride_);
      direct ? add_directly(band, left, right, sums) : add_and_deliver(band, left, right, sums);
    }
  }

  void add_directly(const Pass& band, const Scalars& left, const Panels& right,
                    const Panels& sums) {
    Panels addend = sums;
    if (is_first(band)) {
      addend = problem_.addend.data == nullptr ? Panels{}
                                               : panels_at(problem_.addend, band.item, band.block);
    }
    multiply_into(left, right, addend,
                  is_last(band) ? panels_at(problem_.out, band.item, band.block) : sums,
                  band.block.rows, band.block.columns, band.depth, &ahead_);
  }

  // Finished sums are written while they are still in the first-level cache.
  void add_and_deliver(const Pass& band, const Scalars& left, const Panels& right,
                       const Panels& sums) {
    const Submatrix& block = band.block;
    const int64_t most_rows =
        is_last(band) && block.columns > 2 * kTileColumns ? kTileRows : kBandRows;
    for (int64_t row = 0; row < block.rows;) {
      // The micro-kernel shares the last rows evenly between two tiles.
      const int64_t rows = block.rows - row < most_rows + kTileRows ? block.rows - row : most_rows;
      float* strip = sums.at(one_pass() ? 0 : row, 0);
      multiply_panels({left.data + row * left.row_stride, left.row_stride, left.depth_stride},
                      right, Panels::row_major(strip, sums_stride_), rows, block.columns,
                      band.depth, !is_first(band), &ahead_);
      if (is_last(band)) {
        share_.deliver(problem_, band.item, {block.row + row, block.column, rows, block.columns},
                       strip, sums_stride_);
      }
      row += rows;
    }
  }

  const Gemm& problem_;
  const Share& share_;
  bool right_in_place_;
  // The most of each side that a pass takes.
  int64_t depth_;
  int64_t columns_;
  int64_t rows_;

  int64_t sums_stride_;
  Scratch scratch_;
  float* right_;
  float* band_;
  float* sums_;
  Ahead ahead_;
};

}  // namespace

bool needs_no_packing(const Gemm& p) {
  if (p.rows > kBandRows || p.right.columns.tile != 0 ||
      !are_plain_floats(p.right, {0, 0, p.depth, p.columns})) {
    return false;
  }
  // Vectors that straddle two lines come slowly from the second-level cache, and so does a batch
  // from memory.
  const int64_t stride = p.right.rows.stride;
  const bool roomy = stride % kLanes == 0 && p.batch == 1;
  return p.depth * greater(p.columns, stride) <= (roomy ? kSecondCacheFloats : kFirstCacheFloats);
}

void multiply_packed(const Gemm& problem, const Share& share) {
  PackedShare(problem, share).compute();
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
