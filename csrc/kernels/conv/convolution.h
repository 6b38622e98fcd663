// Convolutions on row-major tensors, summed in float32 and rounded once.
#pragma once

#include <cstdint>

#include "kernels/cores.h"
#include "kernels/element.h"

namespace softnpu::kernels {

// Along one dimension, output o reads input o * stride - padding + t * dilation for each tap t.
// What lies outside the input is zero. The padding may be negative, and `out` any positive size.
struct Window {
  int64_t in = 1;
  int64_t out = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  // From the first input that is read to the last, padding included.
  [[gnu::always_inline]] constexpr int64_t span() const {
    return (out - 1) * stride + (taps - 1) * dilation + 1;
  }

  [[gnu::always_inline]] constexpr bool is_identity() const {
    return taps == 1 && stride == 1 && padding == 0 && in == out;
  }

  [[gnu::always_inline]] constexpr bool suits_winograd() const {
    return taps == 3 && stride == 1 && dilation <= 8;
  }

  // Winograd's method pairs outputs that are `dilation` apart. Counts the pairs in `outputs`.
  [[gnu::always_inline]] constexpr int64_t pairs_in(int64_t outputs) const {
    const int64_t rest = outputs % (2 * dilation);
    return (outputs - rest) / 2 + (rest < dilation ? rest : dilation);
  }
};

// The input is [batch, groups, in_channels, z, y, x], the output likewise, and the weight
// [groups, out_channels, in_channels, z, y, x]. No size is zero.
struct Convolution {
  Element type = Element::kFloat32;
  int64_t batch = 1;
  int64_t groups = 1;
  int64_t in_channels = 1;
  int64_t out_channels = 1;
  Window z;
  Window y;
  Window x;

  [[gnu::always_inline]] constexpr int64_t in_pixels() const { return z.in * y.in * x.in; }
  [[gnu::always_inline]] constexpr int64_t out_pixels() const { return z.out * y.out * x.out; }
  [[gnu::always_inline]] constexpr int64_t taps() const { return z.taps * y.taps * x.taps; }
  [[gnu::always_inline]] constexpr int64_t products() const {
    return batch * groups * out_channels * out_pixels() * in_channels * taps();
  }

  // A 1x1 convolution, which is a plain matrix product.
  [[gnu::always_inline]] constexpr bool is_pointwise() const {
    return z.is_identity() && y.is_identity() && x.is_identity();
  }

  // A group has too few outputs to fill the lanes of a vector, and its padded input is small.
  [[gnu::always_inline]] constexpr bool is_slender() const {
    const double padded = static_cast<double>(in_channels) * static_cast<double>(z.span()) *
                          static_cast<double>(y.span()) *
                          static_cast<double>(x.span() + 16 * x.stride);
    return out_channels <= 8 && (taps() > 1 || in_channels == 1) && padded <= 0x1p21;
  }

  [[gnu::always_inline]] constexpr bool suits_winograd() const {
    // A tile takes 16 products, and a pixel about 8 without it. The weights cost 20 tiles' worth.
    const int64_t tiles = batch * y.pairs_in(y.out) * x.pairs_in(x.out);
    return z.is_identity() && z.in == 1 && y.suits_winograd() && x.suits_winograd() &&
           in_channels >= 16 && in_channels <= 2048 && out_channels >= 16 &&
           16 * (tiles + 20) < 8 * batch * out_pixels();
  }
};

// A function writes one of the first three and reads the others. The bias, which may be null, has a
// value for each channel of what is written.
struct ConvolutionData {
  void* input;
  void* weight;
  void* output;
  const void* bias = nullptr;
};

void convolve(const Convolution& convolution, const ConvolutionData& data, const Cores& cores);

// The gradient of the input from that of the output, which is also a transposed convolution.
void convolve_to_input(const Convolution& convolution, const ConvolutionData& data,
                       const Cores& cores);

// The gradient of the weight from that of the output.
void convolve_to_weight(const Convolution& convolution, const ConvolutionData& data,
                        const Cores& cores);

// Note [Lossy filters]
// Winograd's method adds up a filter's nine weights, and the pixels under them. The pixel under a
// weight of zero then cancels only to within rounding, and so reaches the output. A filter is lossy
// if a weight is zero, or too small to change a sum with the largest, unless all nine are zero.
// The method marks each output channel that has one, and its values are to be computed again. It
// gives up, and returns false, if there are more such channels than `most`.
struct LossyChannels {
  bool* marks;  // for the channels of a group; false beforehand
  int64_t most;
};

}  // namespace softnpu::kernels
