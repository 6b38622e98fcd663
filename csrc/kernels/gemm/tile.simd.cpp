#include "kernels/gemm/tile.simd.h"

#include <array>

#include "kernels/gemm/gemm.h"
#include "kernels/gemm/prefetch.simd.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

constexpr int kUnrolledSteps = 8;

struct Strip {
  Scalars left;
  Panels right;
  Panels addend;
  Panels out;
  int64_t depth;
  Ahead* ahead;
};

// Calls visit(row, v, address) for each vector of a tile in memory.
template <int kRows, int kVectors, class Visit>
SOFTNPU_INLINE void for_each_vector(const Panels& panels, int64_t first_row, int64_t panel,
                                    const Visit& visit) {
  const int64_t stride = panels.row_stride;
  float* line = panels.data + first_row * stride + panel * panels.panel_stride;
  SOFTNPU_UNROLL
  for (int row = 0; row < kRows; ++row, line += stride) {
    keep_in_one_register(line);
    SOFTNPU_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      visit(row, v, line + v * kLanes);
    }
  }
}

// One strip of rows times a range of panels, whose last vectors have `last_lanes` columns.
template <int kRows, int kVectors, bool kFast = false>
[[gnu::noinline]] void multiply_strip(const Strip& strip, int64_t first_row, int64_t first_panel,
                                      int64_t end_panel, int64_t last_lanes) {
  const int64_t row_stride = strip.left.row_stride;
  const int64_t depth_stride = kFast ? 1 : strip.left.depth_stride;
  const int64_t right_stride = kFast ? kTileColumns : strip.right.row_stride;
  Ahead* ahead = kFast ? strip.ahead : nullptr;
  Ahead::Run fetched = ahead == nullptr ? Ahead::Run{} : ahead->current;
  const auto is_whole = [&](int v) { return v < kVectors - 1 || last_lanes == kLanes; };
  const auto fetch = [](int, int v, const float* at) {
    if (v * kLanes % 16 == 0) {
      __builtin_prefetch(at, 1);
    }
  };
  for (int64_t panel = first_panel; panel < end_panel; ++panel) {
    for_each_vector<kRows, kVectors>(strip.out, first_row, panel, fetch);
    if (strip.addend.row_stride != 0 && strip.addend.data != strip.out.data) {
      for_each_vector<kRows, kVectors>(strip.addend, first_row, panel, fetch);
    }
    Vec tile[kRows][kVectors] = {};
    const float* left = strip.left.data + first_row * row_stride;
    const float* right = strip.right.data + panel * strip.right.panel_stride;
    const auto step = [&]() __attribute__((always_inline)) {
      Vec line[kVectors];
      SOFTNPU_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        line[v] = load(right + v * kLanes);
      }
      SOFTNPU_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const float factor = left[row * row_stride];
        SOFTNPU_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          add_product(tile[row][v], factor, line[v]);
        }
      }
      left += depth_stride;
      right += right_stride;
    };
    int64_t k = strip.depth;
    for (; kFast && k >= kUnrolledSteps; k -= kUnrolledSteps) {
      if (ahead != nullptr) {
        ahead->fetch(fetched);
      }
      SOFTNPU_UNROLL
      for (int i = 0; i < kUnrolledSteps; ++i) {
        step();
      }
    }
#pragma GCC unroll 1
    for (; k > 0; --k) {
      step();
    }
    if (strip.addend.data != nullptr) {
      for_each_vector<kRows, kVectors>(
          strip.addend, first_row, panel,
          [&](int row, int v, const float* at) __attribute__((always_inline)) {
            tile[row][v] += is_whole(v) ? load(at) : load_first(at, last_lanes);
          });
    }
    for_each_vector<kRows, kVectors>(
        strip.out, first_row, panel, [&](int row, int v, float* at) __attribute__((always_inline)) {
          is_whole(v) ? store(at, tile[row][v]) : store_first(at, tile[row][v], last_lanes);
        });
  }
  if (ahead != nullptr) {
    ahead->current = fetched;
  }
}

constexpr auto kStrips = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array{&multiply_strip<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}(std::make_integer_sequence<int, kTileRows * kTileVectors>());

}  // namespace

void multiply_into(const Scalars& left, const Panels& right, const Panels& addend,
                   const Panels& out, int64_t rows, int64_t columns, int64_t depth, Ahead* ahead) {
  const Strip strip{left, right, addend, out, depth, ahead};
  const bool fast = left.depth_stride == 1 && right.row_stride == kTileColumns;
  const auto kernel_for = [&](int64_t height, int64_t vectors) {
    return fast && height == kTileRows && vectors == kTileVectors
               ? &multiply_strip<kTileRows, kTileVectors, true>
               : kStrips[(height - 1) * kTileVectors + vectors - 1];
  };
  const int64_t whole = columns / kTileColumns;
  const int64_t rest = columns % kTileColumns;
  const int64_t vectors = ceil_div(rest, kLanes);
  for (int64_t row = 0; row < rows;) {
    // The last rows are split evenly: tiles of 4 and 4 rows fill the FMA units, and 6 and 2 do not.
    const int64_t remaining = rows - row;
    const int64_t height = remaining > kTileRows && remaining < kTileRows + 4
                               ? ceil_div(remaining, 2)
                               : lesser(remaining, kTileRows);
    if (whole > 0) {
      kernel_for(height, kTileVectors)(strip, row, 0, whole, kLanes);
    }
    if (rest > 0) {
      kernel_for(height, vectors)(strip, row, whole, whole + 1, rest - (vectors - 1) * kLanes);
    }
    row += height;
  }
}

int64_t run_fma_chains(int64_t steps) {
  constexpr int kChains = kTileRows * kTileVectors;
  // Volatile, so that the compiler can neither work the chains out nor drop them.
  volatile float opaque = 0.5F;
  const Vec factor = splat(opaque);
  Vec chains[kChains];
  for (Vec& chain : chains) {
    chain = splat(opaque);
  }
  for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (Vec& chain : chains) {
      chain = fma(chain, factor, factor);
    }
  }
  for (const Vec& chain : chains) {
    opaque = sum_of_lanes(chain);
  }
  return steps * kChains * kLanes * 2;
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
