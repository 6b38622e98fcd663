#include "kernels/conv/convolution.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "base/rounding.h"
#include "kernels/gemm/gemm.h"
#include "kernels/scratch.h"
#include "kernels/table.h"

namespace softnpu::kernels {
namespace {

// The inputs first, first + stride, ... of a window are all read by the same taps. Their gradient
// is a convolution of stride 1 over the output's gradient, with those taps in reverse.
struct Phase {
  int64_t first;
  int64_t last_tap;
  int64_t tap_step;
  Window window;
};

// Leaves out the phases that no tap reads.
std::vector<Phase> phases_of(const Window& w) {
  const int64_t tap_step = w.stride / std::gcd(w.stride, w.dilation);
  std::vector<Phase> phases;
  for (int64_t tap = w.taps - 1; tap >= std::max<int64_t>(0, w.taps - tap_step); --tap) {
    const int64_t reach = tap * w.dilation - w.padding;
    const int64_t first = (reach % w.stride + w.stride) % w.stride;
    if (first < w.in) {
      phases.push_back({first,
                        tap,
                        tap_step,
                        {w.out, ceil_div(w.in - first, w.stride), tap / tap_step + 1, 1,
                         (reach - first) / w.stride, tap_step * w.dilation / w.stride}});
    }
  }
  return phases;
}

// Moves elements as unsigned integers of their size.
template <class T>
class InputGradient {
 public:
  InputGradient(const Convolution& convolution, const ConvolutionData& data, const Cores& cores)
      : c_(convolution), data_(data), cores_(cores) {}

  void compute() const {
    const std::vector<Phase> zs = phases_of(c_.z);
    const std::vector<Phase> ys = phases_of(c_.y);
    const std::vector<Phase> xs = phases_of(c_.x);
    const auto covers = [](const std::vector<Phase>& phases, const Window& w) {
      return std::ssize(phases) == std::min(w.stride, w.in);
    };
    if (!covers(zs, c_.z) || !covers(ys, c_.y) || !covers(xs, c_.x)) {
      fill_with_bias();
    }
    for (const Phase& z : zs) {
      for (const Phase& y : ys) {
        for (const Phase& x : xs) {
          compute_phase(z, y, x);
        }
      }
    }
  }

 private:
  static constexpr int64_t kPhaseBytes = int64_t{8} << 20;

  int64_t channels() const { return c_.groups * c_.in_channels; }

  // Small copies run on one thread.
  Cores cores_for(int64_t elements) const {
    return {cores_.isa, elements < 16384 ? 1 : cores_.threads, cores_.run};
  }

  void fill_with_bias() const {
    const auto* bias = static_cast<const T*>(data_.bias);
    const int64_t planes = c_.batch * channels();
    cores_for(planes * c_.in_pixels()).for_each(planes, [&](int64_t plane) {
      std::fill_n(static_cast<T*>(data_.input) + plane * c_.in_pixels(), c_.in_pixels(),
                  bias == nullptr ? T{} : bias[plane % channels()]);
    });
  }

  // Swaps the two kinds of channel, and keeps the phase's taps.
  void gather_weight(const Phase& z, const Phase& y, const Phase& x, T* to) const {
    std::vector<int64_t> taps;
    for (int64_t tz = z.last_tap; tz >= 0; tz -= z.tap_step) {
      for (int64_t ty = y.last_tap; ty >= 0; ty -= y.tap_step) {
        for (int64_t tx = x.last_tap; tx >= 0; tx -= x.tap_step) {
          taps.push_back((tz * c_.y.taps + ty) * c_.x.taps + tx);
        }
      }
    }
    // A band of channels at a time, so that whole cache lines are read.
    constexpr int64_t kBand = 8;
    const int64_t bands = ceil_div(c_.in_channels, kBand);
    const int64_t length = c_.out_channels * std::ssize(taps);
    cores_for(channels() * length).for_each(c_.groups * bands, [&](int64_t index) {
      const int64_t group = index / bands;
      const int64_t first = index % bands * kBand;
      const int64_t count = std::min(kBand, c_.in_channels - first);
      const int64_t stride = c_.taps();
      const T* from = static_cast<const T*>(data_.weight) +
                      (group * c_.out_channels * c_.in_channels + first) * stride;
      T* target = to + (group * c_.in_channels + first) * length;
      for (int64_t out = 0; out < c_.out_channels; ++out, from += c_.in_channels * stride) {
        for (const int64_t tap : taps) {
          for (int64_t in = 0; in < count; ++in) {
            target[in * length] = from[in * stride + tap];
          }
          ++target;
        }
      }
    });
  }

  void compute_phase(const Phase& z, const Phase& y, const Phase& x) const {
    Convolution part{c_.type,        c_.batch, c_.groups, c_.out_channels,
                     c_.in_channels, z.window, y.window,  x.window};
    const Scratch weight(sizeof(T) * channels() * c_.out_channels * part.taps());
    gather_weight(z, y, x, weight.as<T>());
    if (part.out_pixels() == c_.in_pixels()) {
      convolve(part, {data_.output, weight.as<T>(), data_.input, data_.bias}, cores_);
      return;
    }
    const int64_t image_bytes = int64_t{sizeof(T)} * channels() * part.out_pixels();
    const int64_t images = std::clamp<int64_t>(kPhaseBytes / image_bytes, 1, c_.batch);
    const Scratch values(images * image_bytes);
    for (int64_t image = 0; image < c_.batch; image += images) {
      part.batch = std::min(images, c_.batch - image);
      T* from =
          static_cast<T*>(data_.output) + image * c_.groups * c_.out_channels * c_.out_pixels();
      convolve(part, {from, weight.as<T>(), values.as<T>(), data_.bias}, cores_);
      T* first = static_cast<T*>(data_.input) + image * channels() * c_.in_pixels() +
                 (z.first * c_.y.in + y.first) * c_.x.in + x.first;
      spread(part, values.as<T>(), first);
    }
  }

  void spread(const Convolution& part, const T* values, T* first) const {
    const int64_t planes = part.batch * channels();
    cores_for(planes * part.out_pixels()).for_each(planes, [&](int64_t plane) {
      const T* from = values + plane * part.out_pixels();
      const int64_t step = c_.x.stride;
      for (int64_t z = 0; z < part.z.out; ++z) {
        for (int64_t y = 0; y < part.y.out; ++y) {
          T* to = first + plane * c_.in_pixels() +
                  (z * c_.z.stride * c_.y.in + y * c_.y.stride) * c_.x.in;
          for (const T* end = from + part.x.out; from < end; ++from, to += step) {
            *to = *from;
          }
        }
      }
    });
  }

  const Convolution& c_;
  const ConvolutionData& data_;
  const Cores& cores_;
};

// Channels by pixels for each group, with the pixels of all images side by side.
Matrix image_matrix(const Convolution& c, void* data, int64_t channels) {
  const int64_t pixels = c.out_pixels();
  const int64_t image = c.groups * channels * pixels;
  Axis columns{1, pixels, image};
  if (c.batch == 1 || pixels == 1) {
    columns = {pixels == 1 ? image : 1};
  }
  return {data, c.type, {pixels}, columns, channels * pixels};
}

Gemm pointwise_product(const Convolution& c, const ConvolutionData& data) {
  return {c.groups,
          c.out_channels,
          c.batch * c.out_pixels(),
          c.in_channels,
          {data.weight, c.type, {c.in_channels}, {1}, c.out_channels * c.in_channels},
          image_matrix(c, data.input, c.in_channels),
          image_matrix(c, data.output, c.out_channels),
          {const_cast<void*>(data.bias), c.type, {1}, {0}, c.out_channels}};
}

// Computes some output channels of an ungrouped convolution by the definition.
void redo_channels(const Convolution& c, const ConvolutionData& data,
                   const std::vector<int64_t>& channels, const Cores& cores) {
  Convolution part = c;
  part.out_channels = std::ssize(channels);
  const int64_t item = size_of(c.type);
  const int64_t filters = item * c.in_channels * c.taps();
  const int64_t plane = item * c.out_pixels();
  const Scratch weight(part.out_channels * filters);
  const Scratch bias(part.out_channels * item);
  const Scratch output(c.batch * part.out_channels * plane);
  const auto copy = [](void* to, int64_t place, const void* from, int64_t index, int64_t bytes) {
    std::memcpy(static_cast<std::byte*>(to) + place * bytes,
                static_cast<const std::byte*>(from) + index * bytes, bytes);
  };
  for (int64_t i = 0; i < part.out_channels; ++i) {
    copy(weight.as<void>(), i, data.weight, channels[i], filters);
    if (data.bias != nullptr) {
      copy(bias.as<void>(), i, data.bias, channels[i], item);
    }
  }
  cores.isa->kernels.convolve_indirectly(part,
                                         {data.input, weight.as<void>(), output.as<void>(),
                                          data.bias == nullptr ? nullptr : bias.as<void>()},
                                         cores);
  for (int64_t i = 0; i < c.batch * part.out_channels; ++i) {
    copy(data.output, i / part.out_channels * c.out_channels + channels[i % part.out_channels],
         output.as<void>(), i, plane);
  }
}

// See Note [Lossy filters]. A large layer in float16 has a few by chance, and keeps its speed.
bool try_winograd(const Convolution& c, const ConvolutionData& data, const Cores& cores) {
  const Scratch marks(c.out_channels * sizeof(bool));
  const LossyChannels lossy{marks.as<bool>(), c.groups == 1 ? c.out_channels / 8 : 0};
  std::fill_n(lossy.marks, c.out_channels, false);
  if (!cores.isa->kernels.convolve_by_winograd(c, data, lossy, cores)) {
    return false;
  }
  std::vector<int64_t> channels;
  for (int64_t channel = 0; channel < c.out_channels; ++channel) {
    if (lossy.marks[channel]) {
      channels.push_back(channel);
    }
  }
  if (!channels.empty()) {
    redo_channels(c, data, channels, cores);
  }
  return true;
}

}  // namespace

void convolve(const Convolution& convolution, const ConvolutionData& data, const Cores& cores) {
  if (convolution.is_slender()) {
    cores.isa->kernels.convolve_directly(convolution, data, cores);
  } else if (convolution.is_pointwise()) {
    multiply(pointwise_product(convolution, data), cores);
  } else if (!convolution.suits_winograd() || !try_winograd(convolution, data, cores)) {
    cores.isa->kernels.convolve_indirectly(convolution, data, cores);
  }
}

void convolve_to_input(const Convolution& convolution, const ConvolutionData& data,
                       const Cores& cores) {
  if (size_of(convolution.type) == 4) {
    InputGradient<uint32_t>(convolution, data, cores).compute();
  } else {
    InputGradient<uint16_t>(convolution, data, cores).compute();
  }
}

void convolve_to_weight(const Convolution& convolution, const ConvolutionData& data,
                        const Cores& cores) {
  if (convolution.is_slender()) {
    cores.isa->kernels.to_weight_directly(convolution, data, cores);
  } else if (convolution.is_pointwise()) {
    const Gemm p = pointwise_product(convolution, data);
    multiply({p.batch, p.rows, p.depth, p.columns, p.out, p.right.transposed(), p.left}, cores);
  } else {
    cores.isa->kernels.to_weight_indirectly(convolution, data, cores);
  }
}

}  // namespace softnpu::kernels
