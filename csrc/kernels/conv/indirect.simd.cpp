// Convolutions as matrix products whose left operand is read through two lists of offsets, so that
// no patch is ever gathered. The lanes of a vector are output channels.
//
//   output[pixel, channel] = sum over taps   of patches[pixel, tap] * weight[channel, tap]
//   weight[channel, tap]   = sum over pixels of patches[pixel, tap] * output[channel, pixel]
#include <atomic>

#include "kernels/conv/patches.simd.h"
#include "kernels/gemm/pack.simd.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// A panel of the right operand stays in the first-level cache, and a task's sums in the second.
constexpr int64_t kMostDepth = kLanes == 16 ? 150 : 256;
constexpr int64_t kMostRows = 512;
constexpr int64_t kMostColumns = 256;
// With fewer pixels in a task, packing the other operand costs more than it saves.
constexpr int64_t kLeastPixels = 64;
constexpr int64_t kLeastColumns = 64;
constexpr int64_t kLeastThreadedIndirectWork = 20'000 * kLanes;
constexpr int64_t kCacheLine = 64;

// Element (row, k) is floats[rows[row] + steps[k]].
struct Indirect {
  const float* floats;
  const int64_t* rows;
  int64_t row_count;
  const int64_t* steps;
  int64_t depth;
};

// Columns of the right operand that are fetched into the cache, a few with each tile.
struct Upcoming {
  const std::byte* first;
  int64_t bytes;
  int64_t stride;
  int64_t count;

  SOFTNPU_INLINE void fetch(int64_t columns) {
    for (; columns > 0 && count > 0; --columns, --count, first += stride) {
      for (int64_t at = 0; at < bytes; at += kCacheLine) {
        __builtin_prefetch(first + at, 0, 2);
      }
    }
  }
};

// sums = left * right + start for one panel, in whole tiles. With no `start` it adds to the sums.
template <int kVectors>
[[gnu::noinline]] void multiply_panel(const Indirect left, const float* right, const float* start,
                                      float* sums, Upcoming upcoming) {
  constexpr int kRows = kVectors == kTileVectors ? kTileRows : Patches::kSpareOffsets;
  const int64_t fetched = ceil_div(upcoming.count * kRows, left.row_count);
  for (int64_t top = 0; top < left.row_count; top += kRows, sums += kRows * kTileColumns) {
    upcoming.fetch(fetched);
    Vec tile[kRows][kVectors];
    const float* rows[kRows];
    SOFTNPU_UNROLL
    for (int row = 0; row < kRows; ++row) {
      rows[row] = left.floats + left.rows[top + row];
      asm("" : "+r"(rows[row]));  // or the loop below does the addition
      SOFTNPU_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        tile[row][v] = Vec{};
      }
    }
    const float* next = right;
    const int64_t* step = left.steps;
    for (const int64_t* end = step + left.depth; step < end; ++step, next += kTileColumns) {
      const int64_t offset = *step;
      Vec line[kVectors];
      SOFTNPU_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        line[v] = load(next + v * kLanes);
      }
      SOFTNPU_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const float factor = rows[row][offset];
        SOFTNPU_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          add_product(tile[row][v], factor, line[v]);
        }
      }
    }
    const float* added = start == nullptr ? sums : start;
    SOFTNPU_UNROLL
    for (int row = 0; row < kRows; ++row, added += start == nullptr ? kTileColumns : 0) {
      SOFTNPU_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(sums + row * kTileColumns + v * kLanes, tile[row][v] + load(added + v * kLanes));
      }
    }
  }
}

template <int kVectors = kTileVectors>
constexpr auto panel_multiplier(int64_t vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) {
      return panel_multiplier<kVectors - 1>(vectors);
    }
  }
  return &multiply_panel<kVectors>;
}

// With room for whole tiles.
constexpr int64_t floats_of_sums(int64_t rows, int64_t columns) {
  return Panels::packed_floats(rows + Patches::kSpareOffsets, columns);
}

constexpr Panels sums_at(float* floats, int64_t rows) {
  return Panels::packed(floats, rows + Patches::kSpareOffsets);
}

// Adds left * right to the sums, or to the row `start` if there is one. The rows of `right` are
// adjacent, and are taken from `first_k` on.
void add_products(const Indirect& left, const Matrix& right, int64_t first_k, Range columns,
                  const float* start, const Panels& sums) {
  const Cut depths(left.depth, kMostDepth);
  const auto panel = Scratch::of_floats(depths.longest() * kTileColumns);
  const int64_t item = size_of(right.type);
  for (int64_t column = 0; column < columns.count; column += kTileColumns) {
    const int64_t width = lesser(kTileColumns, columns.count - column);
    for (int64_t part = 0; part < depths.parts; ++part) {
      const auto [k, depth] = depths[part];
      pack(right, {first_k + k, columns.first + column, depth, width},
           Panels::packed(panel.floats(), depth));
      const Matrix next = right.advanced(right.rows.offset(first_k + k + depth) +
                                         right.columns.offset(columns.first + column));
      panel_multiplier(ceil_div(width, kLanes))(
          {left.floats, left.rows, left.row_count, left.steps + k, depth}, panel.floats(),
          start == nullptr || k > 0 ? nullptr : start + column, sums.at(0, column),
          {static_cast<const std::byte*>(next.data), depth * item, right.columns.stride * item,
           width});
    }
  }
}

// The output channels of every group, in ranges of whole panels.
class Columns {
 public:
  Columns(const Convolution& c, int64_t most)
      : c_(c), panels_(ceil_div(c.out_channels, kTileColumns), most / kTileColumns) {}

  int64_t count() const { return c_.groups * panels_.parts; }
  int64_t longest() const { return panels_.longest() * kTileColumns; }
  int64_t group(int64_t index) const { return index / panels_.parts; }
  // Counted through all groups.
  Range operator[](int64_t index) const {
    const Range panels = panels_[index % panels_.parts];
    const Range own =
        clipped(panels.first * kTileColumns, panels.count * kTileColumns, c_.out_channels);
    return {group(index) * c_.out_channels + own.first, own.count};
  }

 private:
  const Convolution& c_;
  Cut panels_;
};

// Taps by channels.
Matrix weight_matrix(const Convolution& c, const ConvolutionData& data) {
  return {data.weight, c.type, {1}, {c.in_channels * c.taps()}};
}

// The pixels of all images by channels.
Matrix output_matrix(const Convolution& c, const ConvolutionData& data) {
  const int64_t pixels = c.out_pixels();
  return {data.output, c.type, {1, pixels, c.groups * c.out_channels * pixels}, {pixels}};
}

int64_t threads_for(const Convolution& c, const Cores& cores) {
  return c.products() < kLeastThreadedIndirectWork ? 1 : cores.threads;
}

// Whether so many equal tasks leave the threads idle for little of the time.
bool is_balanced(int64_t tasks, int64_t threads) {
  return 8 * round_up(tasks, threads) <= 9 * tasks;
}

// Each thread takes the next task when it is free.
template <class Body>
void run_tasks(int64_t count, int64_t threads, const Cores& cores, const Body& body) {
  std::atomic<int64_t> next = 0;
  cores.for_each(lesser(threads, count), [&](int64_t) {
    for (int64_t task = next++; task < count; task = next++) {
      body(task);
    }
  });
}

void convolve_region(const Convolution& c, const ConvolutionData& data, const Region& region,
                     int64_t group, Range columns) {
  const Cut blocks(c.in_channels, kMostDepth / c.taps());
  const Patches patches(c, region, blocks.longest());
  const auto floats = Scratch::of_floats(floats_of_sums(region.pixels(), columns.count));
  const Panels sums = sums_at(floats.floats(), region.pixels());
  alignas(Vec) float bias[kMostColumns];
  read_bias(c, data, columns, bias);
  for (int64_t block = 0; block < blocks.parts; ++block) {
    const auto [first, count] = blocks[block];
    patches.read(data.input, {group * c.in_channels + first, count});
    add_products(
        {patches.floats(), patches.pixels(), region.pixels(), patches.taps(), count * c.taps()},
        weight_matrix(c, data), first * c.taps(), columns, block == 0 ? bias : nullptr, sums);
  }
  const Matrix output = output_matrix(c, data);
  const int64_t pixels = region.pixels_per_image();
  for (int64_t image = 0; image < region.images.count; ++image) {
    write_columns({sums.at(image * pixels, 0), sums.row_stride, sums.panel_stride}, pixels,
                  columns.count,
                  output.advanced((region.images.first + image) * output.rows.tile_stride +
                                  columns.first * c.out_pixels() + region.first_pixel(c)));
  }
}

// Blocks of the weight are summed over all regions. If they are too few for the threads, the
// regions are divided into layers, whose sums are added at the end in a fixed order.
class WeightGradient {
 public:
  WeightGradient(const Convolution& c, const ConvolutionData& data, const Cores& cores)
      : c_(c),
        data_(data),
        cores_(cores),
        threads_(threads_for(c, cores)),
        channels_(c.in_channels, kMostRows / c.taps()),
        columns_(c, kMostColumns),
        regions_(c, lesser(kMostRows,
                           greater(kLeastPixels, ceil_div(c.batch * c.out_pixels(), threads_)))),
        blocks_(channels_.parts * columns_.count()),
        block_floats_(floats_of_sums(channels_.longest() * c.taps(), columns_.longest())) {}

  void compute() const {
    int64_t layers = 1;
    while (layers < regions_.count() && !is_balanced(layers * blocks_, threads_)) {
      ++layers;
    }
    if (layers > 1) {
      compute_in_layers(Cut(regions_.count(), ceil_div(regions_.count(), layers)));
      return;
    }
    run_tasks(blocks_, threads_, cores_, [&](int64_t block) {
      const auto sums = Scratch::of_floats(block_floats_);
      sum(block, {0, regions_.count()}, sums.floats());
      write(block, sums.floats());
    });
  }

 private:
  void compute_in_layers(const Cut& layers) const {
    const auto all = Scratch::of_floats(blocks_ * layers.parts * block_floats_);
    run_tasks(blocks_ * layers.parts, threads_, cores_, [&](int64_t task) {
      sum(task / layers.parts, layers[task % layers.parts], all.floats() + task * block_floats_);
    });
    run_tasks(blocks_, threads_, cores_, [&](int64_t block) {
      float* first = all.floats() + block * layers.parts * block_floats_;
      const int64_t rows = channels_of(block).count * c_.taps();
      for (int64_t layer = 1; layer < layers.parts; ++layer) {
        for (int64_t row = 0; row < rows; ++row) {
          for (int64_t column = 0; column < columns_of(block).count; column += kLanes) {
            float* at = sums_at(first, rows).at(row, column);
            store(at, load(at) + load(at + layer * block_floats_));
          }
        }
      }
      write(block, first);
    });
  }

  Range channels_of(int64_t block) const { return channels_[block % channels_.parts]; }
  Range columns_of(int64_t block) const { return columns_[block / channels_.parts]; }

  void sum(int64_t block, Range regions, float* sums) const {
    static constexpr float kZeros[kMostColumns] = {};
    const auto [first, count] = channels_of(block);
    const int64_t group = columns_.group(block / channels_.parts);
    const int64_t rows = count * c_.taps();
    for (int64_t index = 0; index < regions.count; ++index) {
      const Region region = regions_[regions.first + index];
      const Patches patches(c_, region, count);
      patches.read(data_.input, {group * c_.in_channels + first, count});
      add_products({patches.floats(), patches.taps(), rows, patches.pixels(), region.pixels()},
                   output_matrix(c_, data_),
                   region.images.first * c_.out_pixels() + region.first_pixel(c_),
                   columns_of(block), index == 0 ? kZeros : nullptr, sums_at(sums, rows));
    }
  }

  void write(int64_t block, float* sums) const {
    const Range channels = channels_of(block);
    const Range columns = columns_of(block);
    const int64_t rows = channels.count * c_.taps();
    write_columns(sums_at(sums, rows), rows, columns.count,
                  weight_matrix(c_, data_).advanced(
                      (columns.first * c_.in_channels + channels.first) * c_.taps()));
  }

  const Convolution& c_;
  const ConvolutionData& data_;
  const Cores& cores_;
  int64_t threads_;
  Cut channels_;
  Columns columns_;
  Regions regions_;
  int64_t blocks_;
  int64_t block_floats_;
};

}  // namespace

void convolve_indirectly(const Convolution& c, const ConvolutionData& data, const Cores& cores) {
  const int64_t threads = threads_for(c, cores);
  int64_t width = kMostColumns;
  int64_t pixels = kMostRows;
  while (pixels > kLeastPixels &&
         !is_balanced(Regions(c, pixels).count() * Columns(c, width).count(), threads)) {
    (width > kLeastColumns ? width : pixels) /= 2;
  }
  const Regions regions(c, pixels);
  const Columns columns(c, width);
  run_tasks(regions.count() * columns.count(), threads, cores, [&](int64_t task) {
    const int64_t part = task / regions.count();
    convolve_region(c, data, regions[task % regions.count()], columns.group(part), columns[part]);
  });
}

void to_weight_indirectly(const Convolution& c, const ConvolutionData& data, const Cores& cores) {
  WeightGradient(c, data, cores).compute();
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
