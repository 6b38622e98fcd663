// 3 by 3 convolutions of stride 1 by Winograd's F(2x2, 3x3): 16 products for a tile of four pixels,
// where the definition takes 36. Its factors are 1 and 1/2, so it is about as accurate as the
// definition, and exact on small integers. Larger tiles would be faster, and neither.
//
// The lanes of a vector are channels here, so a region of the input is transposed on the way in and
// its output on the way out. With dilation, the pixels of a tile are that far apart.
#include <atomic>

#include "kernels/conv/regions.simd.h"
#include "kernels/gemm/pack.simd.h"
#include "kernels/scratch.h"
#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

constexpr int64_t kPoints = 16;
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kBlockColumns = 64;
constexpr int64_t kMostTiles = 100;  // in a region
constexpr int64_t kMostWeightFloats = int64_t{4} << 20;

// Keeps the sixteen matrices out of each other's cache sets.
constexpr int64_t kSkew = 16;

// Some of a group's output channels, with their weights transformed.
struct Filters {
  int64_t group;
  int64_t first;
  int64_t count;
  float* points;  // sixteen packed matrices, in_channels by count
  int64_t point_stride;
  float* bias;
  bool* lossy;  // a mark for each
};

// Applies a transform of kIn values into kOut, down the columns and then along the rows.
template <int kIn, int kOut, class Read, class Transform, class Write>
SOFTNPU_INLINE void transform_square(const Read& read, const Transform& transform,
                                     const Write& write) {
  Vec half[kOut][kIn];
  SOFTNPU_UNROLL
  for (int x = 0; x < kIn; ++x) {
    Vec in[kIn];
    Vec out[kOut];
    SOFTNPU_UNROLL
    for (int y = 0; y < kIn; ++y) {
      in[y] = read(y * kIn + x);
    }
    transform(in, out);
    SOFTNPU_UNROLL
    for (int y = 0; y < kOut; ++y) {
      half[y][x] = out[y];
    }
  }
  SOFTNPU_UNROLL
  for (int y = 0; y < kOut; ++y) {
    Vec out[kOut];
    transform(half[y], out);
    SOFTNPU_UNROLL
    for (int x = 0; x < kOut; ++x) {
      write(y * kOut + x, out[x]);
    }
  }
}

constexpr auto kWeightTransform = [](const Vec* g, Vec* u) {
  u[0] = g[0];
  u[1] = (g[0] + g[2] + g[1]) * 0.5F;
  u[2] = (g[0] + g[2] - g[1]) * 0.5F;
  u[3] = g[2];
};

constexpr auto kInputTransform = [](const Vec* d, Vec* v) {
  v[0] = d[0] - d[2];
  v[1] = d[1] + d[2];
  v[2] = d[2] - d[1];
  v[3] = d[1] - d[3];
};

constexpr auto kOutputTransform = [](const Vec* m, Vec* y) {
  y[0] = m[0] + m[1] + m[2];
  y[1] = m[1] - m[2] - m[3];
};

// See Note [Lossy filters]. A lane is a filter, whose weights are kTileColumns apart.
SOFTNPU_INLINE Ints is_lossy(const float* weights) {
  Vec least = abs(load(weights));
  Vec most = least;
  SOFTNPU_UNROLL
  for (int tap = 1; tap < 9; ++tap) {
    const Vec size = abs(load(weights + tap * kTileColumns));
    least = size < least ? size : least;
    most = max(size, most);
  }
  return least * 0x1p24F < most;
}

void transform_weights(const Convolution& c, const ConvolutionData& data, const Filters& filters,
                       const Cores& cores) {
  constexpr int64_t kChannels = 16;
  const int64_t first = filters.group * c.out_channels + filters.first;
  const Matrix weight{data.weight, c.type, {1}, {9 * c.in_channels}};
  const int64_t stride = filters.point_stride;
  cores.for_each(ceil_div(filters.count, kTileColumns), [&](int64_t panel) {
    const int64_t column = panel * kTileColumns;
    const int64_t columns = lesser(kTileColumns, filters.count - column);
    const auto taps = Scratch::of_floats(9 * kChannels * kTileColumns);
    Ints lossy[kTileColumns / kLanes] = {};
    for (int64_t band = 0; band < c.in_channels; band += kChannels) {
      const int64_t channels = lesser(kChannels, c.in_channels - band);
      pack(weight, {9 * band, first + column, 9 * channels, columns},
           Panels::packed(taps.floats(), 9 * channels));
      for (int64_t channel = 0; channel < channels; ++channel) {
        for (int64_t lane = 0; lane < columns; lane += kLanes) {
          const float* from = taps.floats() + 9 * channel * kTileColumns + lane;
          float* to =
              Panels::packed(filters.points, c.in_channels).at(band + channel, column + lane);
          lossy[lane / kLanes] |= is_lossy(from);
          transform_square<3, 4>([=](int64_t i) { return load(from + i * kTileColumns); },
                                 kWeightTransform,
                                 [=](int64_t i, Vec value) { store(to + i * stride, value); });
        }
      }
    }
    for (int64_t i = 0; i < columns; ++i) {
      filters.lossy[column + i] = lossy[i / kLanes][i % kLanes] != 0;
    }
  });
  read_bias(c, data, {first, filters.count}, filters.bias);
}

// The first output of a tile, along one dimension.
int64_t start_of(const Window& w, int64_t tile) { return tile + tile / w.dilation * w.dilation; }

// Tiles interleave in bands, and a region has whole bands.
int64_t band_of(const Window& w) { return 2 * w.dilation; }

Range outputs_of(const Window& w, Range bands) {
  return clipped(bands.first * band_of(w), bands.count * band_of(w), w.out);
}

Range inputs_of(const Window& w, Range outputs) {
  return clipped(outputs.first - w.padding, round_up(outputs.count, band_of(w)) + band_of(w), w.in);
}

// Calls body(pixel in the image, pixel in the rectangle, count) for the fewest adjacent runs.
template <class Body>
void for_each_run(Range ys, Range xs, int64_t width, const Body& body) {
  const int64_t rows = xs.count == width ? ys.count : 1;
  for (int64_t y = 0; y < ys.count && xs.count > 0; y += rows) {
    body((ys.first + y) * width + xs.first, y * xs.count, rows * xs.count);
  }
}

// The tiles of a region, computed by one thread.
class Tiles {
 public:
  Tiles(const Convolution& c, const ConvolutionData& data, const Filters& filters,
        const Region& region)
      : c_(c),
        data_(data),
        filters_(filters),
        images_(region.images),
        ys_(region.y),
        xs_(region.x),
        down_(c.y.pairs_in(ys_.count)),
        across_(c.x.pairs_in(xs_.count)),
        tiles_(images_.count * down_ * across_),
        input_stride_(tiles_ * kFastRowStride + kSkew),
        sums_stride_(tiles_ * kBlockColumns + kSkew),
        inputs_(sizeof(float) * ceil_div(c.in_channels, kBlockDepth) * kPoints * input_stride_),
        sums_(sizeof(float) * kPoints * sums_stride_) {}

  // Whether every output is finite.
  bool compute() const {
    for (int64_t image = 0; image < images_.count; ++image) {
      for (int64_t k = 0; k < c_.in_channels; k += kBlockDepth) {
        transform_input(image, {k, lesser(kBlockDepth, c_.in_channels - k)});
      }
    }
    bool finite = true;
    for (int64_t column = 0; column < filters_.count; column += kBlockColumns) {
      const Range columns{column, lesser(kBlockColumns, filters_.count - column)};
      multiply(columns);
      for (int64_t image = 0; image < images_.count; ++image) {
        finite = transform_output(image, columns) && finite;
      }
    }
    return finite;
  }

 private:
  float* inputs_at(int64_t k) const {
    return inputs_.floats() + k / kBlockDepth * kPoints * input_stride_;
  }

  void transform_input(int64_t image, Range channels) const {
    const Range ys = inputs_of(c_.y, ys_);
    const Range xs = inputs_of(c_.x, xs_);
    const int64_t stride = round_up(channels.count, 16) + kSkew;
    const auto pixels = Scratch::of_floats((ys.count * xs.count + 1) * stride);
    float* zeros = pixels.floats() + ys.count * xs.count * stride;
    std::memset(zeros, 0, sizeof(float) * stride);
    const int64_t plane = ((images_.first + image) * c_.groups + filters_.group) * c_.in_channels;
    for_each_run(ys, xs, c_.x.in, [&](int64_t from, int64_t to, int64_t count) {
      pack({data_.input, c_.type, {1}, {c_.in_pixels()}},
           {from, plane + channels.first, count, channels.count},
           Panels::row_major(pixels.floats() + to * stride, stride));
    });
    const int64_t point_stride = input_stride_;
    float* to = inputs_at(channels.first) + image * down_ * across_ * kFastRowStride;
    for (int64_t tile_y = 0; tile_y < down_; ++tile_y) {
      const int64_t top = ys_.first - c_.y.padding - ys.first + start_of(c_.y, tile_y);
      for (int64_t tile_x = 0; tile_x < across_; ++tile_x, to += kFastRowStride) {
        const int64_t left = xs_.first - c_.x.padding - xs.first + start_of(c_.x, tile_x);
        const float* from[kPoints];
        for (int64_t i = 0; i < kPoints; ++i) {
          const int64_t y = top + i / 4 * c_.y.dilation;
          const int64_t x = left + i % 4 * c_.x.dilation;
          const bool inside = y >= 0 && y < ys.count && x >= 0 && x < xs.count;
          from[i] = inside ? pixels.floats() + (y * xs.count + x) * stride : zeros;
        }
        for (int64_t lane = 0; lane < channels.count; lane += kLanes) {
          transform_square<4, 4>(
              [&](int64_t i) { return load(from[i] + lane); }, kInputTransform,
              [=](int64_t i, Vec value) { store(to + i * point_stride + lane, value); });
        }
      }
    }
  }

  void multiply(Range columns) const {
    for (int64_t point = 0; point < kPoints; ++point) {
      const Panels all =
          Panels::packed(filters_.points + point * filters_.point_stride, c_.in_channels);
      for (int64_t k = 0; k < c_.in_channels; k += kBlockDepth) {
        multiply_panels({inputs_at(k) + point * input_stride_, kFastRowStride},
                        {all.at(k, columns.first), all.row_stride, all.panel_stride},
                        Panels::row_major(sums_.floats() + point * sums_stride_, kBlockColumns),
                        tiles_, columns.count, lesser(kBlockDepth, c_.in_channels - k), k > 0);
      }
    }
  }

  bool transform_output(int64_t image, Range columns) const {
    constexpr int64_t kStride = kBlockColumns + kSkew;
    const int64_t count = ys_.count * xs_.count;
    // One more, for the pixels of a tile that lie past the edge.
    const auto pixels = Scratch::of_floats((count + 1) * kStride);
    const int64_t point_stride = sums_stride_;
    const float* from = sums_.floats() + image * down_ * across_ * kBlockColumns;
    Vec zero_if_finite{};
    for (int64_t tile_y = 0; tile_y < down_; ++tile_y) {
      const int64_t top = start_of(c_.y, tile_y);
      for (int64_t tile_x = 0; tile_x < across_; ++tile_x, from += kBlockColumns) {
        const int64_t left = start_of(c_.x, tile_x);
        float* to[4];
        for (int64_t i = 0; i < 4; ++i) {
          const int64_t y = top + i / 2 * c_.y.dilation;
          const int64_t x = left + i % 2 * c_.x.dilation;
          const bool inside = y < ys_.count && x < xs_.count;
          to[i] = pixels.floats() + (inside ? y * xs_.count + x : count) * kStride;
        }
        for (int64_t lane = 0; lane < columns.count; lane += kLanes) {
          const Vec bias = load(filters_.bias + columns.first + lane);
          Vec total{};
          transform_square<4, 2>([=](int64_t i) { return load(from + i * point_stride + lane); },
                                 kOutputTransform,
                                 [&](int64_t i, Vec value) {
                                   total += value;
                                   store(to[i] + lane, value + bias);
                                 });
          zero_if_finite += total * 0.0F;
        }
      }
    }
    const int64_t plane = ((images_.first + image) * c_.groups + filters_.group) * c_.out_channels +
                          filters_.first + columns.first;
    const Matrix output{data_.output, c_.type, {1}, {c_.out_pixels()}};
    for_each_run(ys_, xs_, c_.x.out, [&](int64_t to, int64_t first, int64_t length) {
      write_columns(Panels::row_major(pixels.floats() + first * kStride, kStride), length,
                    columns.count, output.advanced(plane * c_.out_pixels() + to));
    });
    return sum_of_lanes(zero_if_finite) == 0;
  }

  const Convolution& c_;
  const ConvolutionData& data_;
  const Filters& filters_;
  Range images_;
  Range ys_;
  Range xs_;
  int64_t down_;
  int64_t across_;
  int64_t tiles_;
  int64_t input_stride_;
  int64_t sums_stride_;
  Scratch inputs_;
  Scratch sums_;
};

bool convolve_regions(const Convolution& c, const ConvolutionData& data, const Filters& filters,
                      const Cores& cores) {
  const int64_t tiles = c.batch * c.y.pairs_in(c.y.out) * c.x.pairs_in(c.x.out);
  const int64_t most = lesser(kMostTiles, greater(2 * kTileRows, ceil_div(tiles, cores.threads)));
  const Cut xs(ceil_div(c.x.out, band_of(c.x)), lesser(most / c.y.dilation, 32) / c.x.dilation);
  const int64_t across = xs.longest() * c.x.dilation;
  const Cut ys(ceil_div(c.y.out, band_of(c.y)), ceil_div(most, across) / c.y.dilation);
  const Cut images(c.batch, most / (across * ys.longest() * c.y.dilation));
  const int64_t regions = images.parts * ys.parts * xs.parts;
  // The regions differ in size, so each thread takes the next one that is free.
  std::atomic<int64_t> next = 0;
  std::atomic<bool> finite = true;
  cores.for_each(lesser(cores.threads, regions), [&](int64_t) {
    for (int64_t i = next++; i < regions && finite; i = next++) {
      const Region region{images[i / (ys.parts * xs.parts)],
                          {0, 1},
                          outputs_of(c.y, ys[i / xs.parts % ys.parts]),
                          outputs_of(c.x, xs[i % xs.parts])};
      if (!Tiles(c, data, filters, region).compute()) {
        finite = false;
      }
    }
  });
  return finite;
}

}  // namespace

bool convolve_by_winograd(const Convolution& c, const ConvolutionData& data, LossyChannels lossy,
                          const Cores& cores) {
  const int64_t most =
      lesser(round_up(c.out_channels, kBlockColumns),
             kMostWeightFloats / (kPoints * c.in_channels) / kBlockColumns * kBlockColumns);
  const int64_t point_stride = c.in_channels * most + kSkew;
  const auto points = Scratch::of_floats(kPoints * point_stride);
  const auto bias = Scratch::of_floats(most);
  for (int64_t group = 0; group < c.groups; ++group) {
    for (int64_t first = 0; first < c.out_channels; first += most) {
      const Filters filters{group,
                            first,
                            lesser(most, c.out_channels - first),
                            points.floats(),
                            point_stride,
                            bias.floats(),
                            lossy.marks + first};
      transform_weights(c, data, filters, cores);
      for (int64_t i = 0; i < filters.count; ++i) {
        lossy.most -= filters.lossy[i] ? 1 : 0;
      }
      if (lossy.most < 0 || !convolve_regions(c, data, filters, cores)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
