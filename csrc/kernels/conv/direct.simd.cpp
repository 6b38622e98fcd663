// Convolutions with too few output channels in a group to fill a vector, as depthwise ones have.
// The lanes are pixels of a row. A group's input is copied once, padded, and every tap is a load at
// an offset into that copy.
#include "kernels/conv/convolution.h"
#include "kernels/scratch.h"
#include "kernels/simd/vec.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// Enough sums at once to hide the latency of an addition.
constexpr int64_t kChains = 8;
// The output channels that share each load of the input.
constexpr int64_t kMostChannels = 4;
// This many output rows, and as many input rows, fit the registers of every instruction set.
constexpr int64_t kColumnRows = 7;
// With AVX2, columns of three taps measured slower than spots.
constexpr int64_t kLeastColumnTaps = kLanes == 16 ? 2 : 4;
constexpr int64_t kLeastThreadedDirectWork = 100'000;

// How many sums each of some channels can keep in registers, beside a factor of its own.
constexpr int64_t sums_for(int64_t channels, int64_t most) {
  return lesser(most, (kRegisters - 1) / channels - 1);
}

// Calls body.operator()<kCount>(first) for runs that cover [0, count).
template <int kCount = kMostChannels, class Body>
void for_each_few(int64_t count, const Body& body, int64_t first = 0) {
  for (; first + kCount <= count; first += kCount) {
    body.template operator()<kCount>(first);
  }
  if constexpr (kCount > 1) {
    for_each_few<kCount - 1>(count, body, first);
  }
}

// One vector of a row of the output.
struct Spot {
  int32_t staged;  // where its first tap reads
  int32_t pixel;
  int32_t lanes;
};

// The copy of a group's input is [phase][channel][z][y][x / stride], where the phase is x % stride.
struct Staging {
  explicit Staging(const Convolution& c)
      : pitch(ceil_div(c.x.span(), c.x.stride)),
        plane(c.z.span() * c.y.span() * pitch),
        phase(round_up(c.in_channels * plane, kLanes) + kLanes),
        floats(phase * c.x.stride),
        taps(c.in_channels * c.taps()),
        spots(c.z.out * c.y.out * ceil_div(c.x.out, kLanes)),
        pixels(round_up(c.out_pixels(), kLanes) + kLanes) {}

  int64_t pitch;
  int64_t plane;
  int64_t phase;
  int64_t floats;
  int64_t taps;
  int64_t spots;
  int64_t pixels;  // from one channel of the output to the next, with room for a last vector
};

// What one thread needs, for one image and group after another.
class Worker {
 public:
  Worker(const Convolution& c, const void* input)
      : c_(c),
        input_(input),
        s_(c),
        padded_(sizeof(float) * s_.floats),
        phased_(c.x.stride == 1 ? 0 : sizeof(float) * s_.floats),
        offsets_(sizeof(int64_t) * s_.taps),
        spots_(sizeof(Spot) * (s_.spots + kChains)) {
    std::memset(padded_.floats(), 0, sizeof(float) * s_.floats);
    list_taps();
    list_spots();
  }

  const Staging& staging() const { return s_; }

  // `item` counts images and groups together.
  void stage(int64_t item) const {
    with_floating_type(c_.type, [&]<class T>(T) { pad(static_cast<const T*>(input_), item); });
    const float* from = padded_.floats();
    float* to = phased_.floats();
    const int64_t stride = c_.x.stride;
    const int64_t length = s_.phase;
    if (stride == 2) {
      for (int64_t i = 0; i < length; i += kLanes) {
        const Vec low = load(from + 2 * i);
        const Vec high = load(from + 2 * i + kLanes);
        store(to + i, shuffle<picks::every_other<0>>(low, high));
        store(to + length + i, shuffle<picks::every_other<1>>(low, high));
      }
    }
    for (int64_t phase = 0; stride > 2 && phase < stride; ++phase) {
      for (int64_t i = 0; i < length; ++i) {
        to[phase * length + i] = from[i * stride + phase];
      }
    }
  }

  // Some channels of the output.
  void convolve(int64_t channels, const float* weights, const float* bias, float* out) const {
    if (channels == 1 && c_.y.taps >= kLeastColumnTaps && c_.y.stride == c_.y.dilation &&
        c_.y.out >= kColumnRows) {
      convolve_by_columns(weights, *bias, out);
      return;
    }
    for_each_few(channels, [&]<int kChannels>(int64_t first) {
      convolve_by_spots<kChannels>(weights + first * s_.taps, bias + first,
                                   out + first * s_.pixels);
    });
  }

  // Adds a vector for each channel and tap, whose lanes add up to that weight's gradient.
  void add_gradients(int64_t channels, const float* gradient, float* sums) const {
    for_each_few(channels, [&]<int kChannels>(int64_t first) {
      constexpr int kMany = sums_for(kChannels, 9);
      constexpr int kFew = (kMany + 1) / 2;
      const float* from = gradient + first * s_.pixels;
      float* to = sums + first * s_.taps * kLanes;
      int64_t tap = 0;
      for (; s_.taps - tap > kFew; tap += kMany) {
        add_some_gradients<kChannels, kMany>(from, tap, to);
      }
      if (tap < s_.taps) {
        add_some_gradients<kChannels, kFew>(from, tap, to);
      }
    });
  }

 private:
  const float* staged() const { return c_.x.stride == 1 ? padded_.floats() : phased_.floats(); }

  // The last vector of a row spills onto the next, which is written later.
  template <int kChannels>
  [[gnu::noinline]] void convolve_by_spots(const float* weights, const float* bias,
                                           float* out) const {
    constexpr int kSpots = sums_for(kChannels, kChains);
    const int64_t* offsets = offsets_.as<int64_t>();
    const int64_t taps = s_.taps;
    const int64_t pixels = s_.pixels;
    const Spot* spots = spots_.as<Spot>();
    for (const Spot* end = spots + s_.spots; spots < end; spots += kSpots) {
      Vec sums[kSpots][kChannels];
      const float* starts[kSpots];
      SOFTNPU_UNROLL
      for (int i = 0; i < kSpots; ++i) {
        starts[i] = staged() + spots[i].staged;
        asm("" : "+r"(starts[i]));  // or the loop below does the addition
        SOFTNPU_UNROLL
        for (int channel = 0; channel < kChannels; ++channel) {
          sums[i][channel] = splat(bias[channel]);
        }
      }
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t offset = offsets[tap];
        Vec factors[kChannels];
        SOFTNPU_UNROLL
        for (int channel = 0; channel < kChannels; ++channel) {
          factors[channel] = splat(weights[channel * taps + tap]);
        }
        SOFTNPU_UNROLL
        for (int i = 0; i < kSpots; ++i) {
          const Vec input = load(starts[i] + offset);
          SOFTNPU_UNROLL
          for (int channel = 0; channel < kChannels; ++channel) {
            add_product(sums[i][channel], factors[channel], input);
          }
        }
      }
      SOFTNPU_UNROLL
      for (int i = 0; i < kSpots; ++i) {
        float* to = out + spots[i].pixel;
        SOFTNPU_UNROLL
        for (int channel = 0; channel < kChannels; ++channel) {
          store(to + channel * pixels, sums[i][channel]);
        }
      }
    }
  }

  // For one channel: computes several output rows at once, which share their loads of input rows.
  // Columns go from right to left, so that what the rightmost stores past a row's end is
  // overwritten.
  void convolve_by_columns(const float* weights, float bias, float* out) const {
    const int64_t across = ceil_div(c_.x.out, kLanes);
    for (int64_t z = 0; z < c_.z.out; ++z) {
      for (int64_t y = 0; y < c_.y.out; y += kColumnRows) {
        const int64_t row = z * c_.y.out + lesser(y, c_.y.out - kColumnRows);
        for (int64_t x = across - 1; x >= 0; --x) {
          const Spot& spot = spots_.as<Spot>()[row * across + x];
          convolve_column(staged() + spot.staged, weights, bias, out + spot.pixel);
        }
      }
    }
  }

  SOFTNPU_INLINE void convolve_column(const float* start, const float* weights, float bias,
                                      float* out) const {
    const int64_t pitch = s_.pitch * c_.y.stride;
    const int64_t width = c_.x.taps;
    const int64_t layer = width * c_.y.taps;
    Vec sums[kColumnRows];
    SOFTNPU_UNROLL
    for (Vec& sum : sums) {
      sum = splat(bias);
    }
    for (int64_t first = 0; first < s_.taps; first += layer) {
      for (int64_t top = first; top < first + width; ++top) {
        const float* from = start + offsets_.as<int64_t>()[top];
        Vec inputs[kColumnRows];
        SOFTNPU_UNROLL
        for (int i = 1; i < kColumnRows; ++i, from += pitch) {
          inputs[i] = load(from);
        }
        for (int64_t tap = top; tap < first + layer; tap += width, from += pitch) {
          const Vec weight = splat(weights[tap]);
          SOFTNPU_UNROLL
          for (int i = 0; i < kColumnRows; ++i) {
            inputs[i] = i + 1 < kColumnRows ? inputs[i + 1] : load(from);
            add_product(sums[i], weight, inputs[i]);
          }
        }
      }
    }
    const int64_t out_pitch = c_.x.out;
    SOFTNPU_UNROLL
    for (int i = 0; i < kColumnRows; ++i) {
      store(out + i * out_pitch, sums[i]);
    }
  }

  template <int kChannels, int kTaps>
  [[gnu::noinline]] void add_some_gradients(const float* gradient, int64_t first_tap,
                                            float* sums) const {
    const int64_t taps = s_.taps;
    const int64_t pixels = s_.pixels;
    Vec products[kTaps][kChannels] = {};
    const float* starts[kTaps];
    SOFTNPU_UNROLL
    for (int i = 0; i < kTaps; ++i) {
      starts[i] = staged() + offsets_.as<int64_t>()[lesser(first_tap + i, taps - 1)];
    }
    const Spot* spot = spots_.as<Spot>();
    for (const Spot* end = spot + s_.spots; spot < end; ++spot) {
      // Both sides are masked, or an infinity beside the row would give NaN.
      const Ints mask = lane_numbers() < spot->lanes;
      Vec factors[kChannels];
      SOFTNPU_UNROLL
      for (int channel = 0; channel < kChannels; ++channel) {
        factors[channel] = keep(load(gradient + channel * pixels + spot->pixel), mask);
      }
      SOFTNPU_UNROLL
      for (int i = 0; i < kTaps; ++i) {
        const Vec input = keep(load(starts[i] + spot->staged), mask);
        SOFTNPU_UNROLL
        for (int channel = 0; channel < kChannels; ++channel) {
          products[i][channel] = fma(factors[channel], input, products[i][channel]);
        }
      }
    }
    SOFTNPU_UNROLL
    for (int i = 0; i < kTaps; ++i) {
      SOFTNPU_UNROLL
      for (int channel = 0; channel < kChannels; ++channel) {
        if (first_tap + i < taps) {
          float* to = sums + (channel * taps + first_tap + i) * kLanes;
          store(to, load(to) + products[i][channel]);
        }
      }
    }
  }

  void list_taps() const {
    auto* offset = offsets_.as<int64_t>();
    for (int64_t z = 0; z < c_.z.taps; ++z) {
      for (int64_t y = 0; y < c_.y.taps; ++y) {
        const int64_t row = z * c_.z.dilation * c_.y.span() + y * c_.y.dilation;
        for (int64_t x = 0; x < c_.x.taps * c_.x.dilation; x += c_.x.dilation) {
          *offset++ = x % c_.x.stride * s_.phase + row * s_.pitch + x / c_.x.stride;
        }
      }
    }
    for (int64_t tap = c_.taps(); tap < s_.taps; ++tap, ++offset) {
      *offset = offset[-c_.taps()] + s_.plane;
    }
  }

  void list_spots() const {
    Spot* spot = spots_.as<Spot>();
    for (int64_t z = 0; z < c_.z.out; ++z) {
      for (int64_t y = 0; y < c_.y.out; ++y) {
        const int64_t row = z * c_.z.stride * c_.y.span() + y * c_.y.stride;
        for (int64_t x = 0; x < c_.x.out; x += kLanes) {
          *spot++ = {static_cast<int32_t>(row * s_.pitch + x),
                     static_cast<int32_t>((z * c_.y.out + y) * c_.x.out + x),
                     static_cast<int32_t>(lesser(kLanes, c_.x.out - x))};
        }
      }
    }
    for (int64_t i = 0; i < kChains; ++i, ++spot) {
      *spot = spot[-1];
    }
  }

  // A row's last vector spills zeros, onto padding or onto a row that is written after it.
  template <class T>
  void pad(const T* input, int64_t item) const {
    const auto first = [](const Window& w) { return greater(0, -w.padding); };
    const auto end = [](const Window& w) { return lesser(w.in, w.span() - w.padding); };
    const T* limit = input + c_.batch * c_.groups * c_.in_channels * c_.in_pixels();
    const int64_t width = end(c_.x) - first(c_.x);
    const int64_t height = end(c_.y) - first(c_.y);
    const int64_t whole = (width - 1) / kLanes * kLanes;
    const Ints tail = lane_numbers() < static_cast<int32_t>(width - whole);
    const int64_t pitch = s_.pitch * c_.x.stride;
    const int64_t in_pitch = c_.x.in;
    for (int64_t channel = 0; width > 0 && channel < c_.in_channels; ++channel) {
      for (int64_t z = first(c_.z); z < end(c_.z); ++z) {
        const T* from = input + (item * c_.in_channels + channel) * c_.in_pixels() +
                        (z * c_.y.in + first(c_.y)) * in_pitch + first(c_.x);
        const int64_t row =
            (channel * c_.z.span() + z + c_.z.padding) * c_.y.span() + greater(0, c_.y.padding);
        float* to = padded_.floats() + row * pitch + greater(0, c_.x.padding);
        for (int64_t y = 0; y < height; ++y, from += in_pitch, to += pitch) {
          for (int64_t x = 0; x < whole; x += kLanes) {
            store(to + x, load(from + x));
          }
          store(to + whole, limit - (from + whole) >= kLanes
                                ? keep(load(from + whole), tail)
                                : load_first(from + whole, width - whole));
        }
      }
    }
  }

  const Convolution& c_;
  const void* input_;
  Staging s_;
  Scratch padded_;
  Scratch phased_;
  Scratch offsets_;
  Scratch spots_;
};

// Calls body(worker, first, end) for each thread's part of `count` things.
template <class Body>
void share_out(const Convolution& c, const void* input, int64_t count, const Cores& cores,
               const Body& body) {
  const int64_t parts = c.products() < kLeastThreadedDirectWork ? 1 : lesser(cores.threads, count);
  cores.for_each(parts, [&](int64_t part) {
    body(Worker(c, input), count * part / parts, count * (part + 1) / parts);
  });
}

}  // namespace

void convolve_directly(const Convolution& c, const ConvolutionData& data, const Cores& cores) {
  const int64_t pixels = c.out_pixels();
  const int64_t planes = c.batch * c.groups * c.out_channels;
  share_out(c, data.input, planes, cores, [&](const Worker& worker, int64_t first, int64_t end) {
    const int64_t taps = worker.staging().taps;
    const int64_t stride = worker.staging().pixels;
    const int64_t most = lesser(kMostChannels, c.out_channels);
    const auto weights = Scratch::of_floats(most * taps);
    const auto sums = Scratch::of_floats(most * stride);
    for (int64_t plane = first; plane < end;) {
      if (plane == first || plane % c.out_channels == 0) {
        worker.stage(plane / c.out_channels);
      }
      const int64_t channel = plane % (c.groups * c.out_channels);
      const int64_t count =
          lesser(most, lesser(end - plane, c.out_channels - plane % c.out_channels));
      float bias[kMostChannels] = {};
      with_floating_type(c.type, [&]<class T>(T) {
        convert(weights.floats(), static_cast<const T*>(data.weight) + channel * taps,
                count * taps);
        for (int64_t i = 0; data.bias != nullptr && i < count; ++i) {
          bias[i] = to_float(static_cast<const T*>(data.bias)[channel + i]);
        }
      });
      worker.convolve(count, weights.floats(), bias, sums.floats());
      with_floating_type(c.type, [&]<class T>(T) {
        for (int64_t i = 0; i < count; ++i, ++plane) {
          convert(static_cast<T*>(data.output) + plane * pixels, sums.floats() + i * stride,
                  pixels);
        }
      });
    }
  });
}

void to_weight_directly(const Convolution& c, const ConvolutionData& data, const Cores& cores) {
  const int64_t pixels = c.out_pixels();
  const int64_t channels = c.groups * c.out_channels;
  share_out(c, data.input, channels, cores, [&](const Worker& worker, int64_t first, int64_t end) {
    const int64_t taps = worker.staging().taps;
    const int64_t stride = worker.staging().pixels;
    const auto gradient = Scratch::of_floats(c.out_channels * stride);
    const auto scratch = Scratch::of_floats(c.out_channels * taps * kLanes);
    float* sums = scratch.floats();
    while (first < end) {
      const int64_t count = lesser(end - first, c.out_channels - first % c.out_channels);
      std::memset(sums, 0, sizeof(Vec) * count * taps);
      for (int64_t image = 0; image < c.batch; ++image) {
        worker.stage(image * c.groups + first / c.out_channels);
        for (int64_t i = 0; i < count; ++i) {
          with_floating_type(c.type, [&]<class T>(T) {
            const T* from =
                static_cast<const T*>(data.output) + (image * channels + first + i) * pixels;
            convert(gradient.floats() + i * stride, from, pixels);
          });
        }
        worker.add_gradients(count, gradient.floats(), sums);
      }
      for (int64_t i = 0; i < count * taps; ++i) {
        sums[i] = sum_of_lanes(load(sums + i * kLanes));
      }
      with_floating_type(c.type, [&]<class T>(T) {
        convert(static_cast<T*>(data.weight) + first * taps, sums, count * taps);
      });
      first += count;
    }
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
