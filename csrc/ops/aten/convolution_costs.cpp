// Both estimates are in nanoseconds on one core. Their factors were fitted to the times of 1,500
// random convolutions and gradients on a Zen 3, and oneDNN's lean to its best case. They were
// checked against 400 more on an Ice Lake.
#include "ops/aten/convolution_costs.h"

#include <algorithm>
#include <cmath>

#include "base/rounding.h"

namespace softnpu::ops {
namespace {

using kernels::Convolution;
using kernels::Window;
using Part = ConvolutionPart;

double real(int64_t count) { return static_cast<double>(count); }

// How much work filling whole vectors adds.
double padding_factor(int64_t size, int64_t lanes) {
  return std::ceil(real(size) / real(lanes)) * real(lanes) / real(size);
}

struct Elements {
  explicit Elements(const Convolution& c)
      : input(real(c.batch * c.groups * c.in_channels) * real(c.in_pixels())),
        output(real(c.batch * c.groups * c.out_channels) * real(c.out_pixels())),
        weight(real(c.groups * c.out_channels * c.in_channels * c.taps())) {}

  double input;
  double output;
  double weight;
};

// The convolutions that give the input's gradient, taken as one.
Convolution reversed(const Convolution& c) {
  const auto reverse = [](const Window& w) {
    return Window{w.out, ceil_div(w.in, w.stride), w.taps, 1, 0, w.dilation};
  };
  return {c.type,        c.batch,      c.groups,     c.out_channels,
          c.in_channels, reverse(c.z), reverse(c.y), reverse(c.x)};
}

double our_time(const Convolution& whole, Part part, int64_t lanes) {
  const Convolution c = part == Part::kInput ? reversed(whole) : whole;
  const Elements elements(whole);
  double time = 12'000 + 0.22 * (elements.input + elements.output);
  double phases = 1;
  if (part == Part::kInput) {
    for (const Window& w : {whole.z, whole.y, whole.x}) {
      phases *= real(std::min(w.stride, w.taps));
    }
    time +=
        1.8 * elements.weight + (c.out_pixels() < whole.in_pixels() ? 0.71 * elements.input : 0);
  }
  const double reads =
      real(c.batch * c.groups * c.in_channels) * real(c.taps()) * real(c.out_pixels());
  const double steps = reads * real(c.out_channels) / real(lanes);
  if (c.is_slender()) {
    const double rows = real(c.in_channels * c.z.in * c.y.in + 8);
    return time + (lanes == 16 ? 0.55 : 0.38) * steps * padding_factor(c.x.out, lanes) +
           1.2 * real(c.batch * c.groups) * phases * rows;
  }
  if (part != Part::kWeight && phases == 1 && c.suits_winograd()) {
    return time + 0.1 * steps;
  }
  time += 0.185 * steps;
  if (c.is_pointwise()) {
    return time;
  }
  // A vector of patches is put together from every row that it touches. Wider ones are no faster.
  const double pieces = 1 + (c.x.out % lanes == 0 ? 0 : real(lanes) / real(c.x.out));
  const double sharing = real(std::clamp<int64_t>(256 / c.taps(), 1, c.in_channels));
  const double per_piece = (c.x.stride == 1 ? 1 : 2.1) + 3.3 / sharing;
  return time + reads * (pieces * per_piece / 8 + (part == Part::kWeight ? 0.32 : 0));
}

double onednn_time(const Convolution& c, Part part, int64_t lanes) {
  const Elements elements(c);
  const double steps = elements.output * real(c.in_channels * c.taps()) / real(lanes);
  const int64_t channels = part == Part::kInput ? c.in_channels : c.out_channels;
  const bool depthwise = c.groups > 1 && c.in_channels == 1 && c.out_channels == 1;
  const bool blocked = c.groups == 1 || (c.in_channels % 8 == 0 && c.out_channels % 8 == 0);
  if (!depthwise && !blocked) {
    return INFINITY;  // it has no kernel of its own for such groups
  }
  const double cast = c.type == kernels::Element::kFloat32 ? 0 : 0.2;
  return 30'000 + steps * (depthwise ? 0.6 : 0.195 * padding_factor(channels, lanes)) +
         (0.37 + cast) * (elements.input + elements.output) + (0.63 + cast) * elements.weight;
}

}  // namespace

bool suits_our_kernels(const Convolution& convolution, Part part, const kernels::Isa& isa) {
  return isa.lanes >= 8 &&
         our_time(convolution, part, isa.lanes) <= onednn_time(convolution, part, isa.lanes);
}

}  // namespace softnpu::ops
