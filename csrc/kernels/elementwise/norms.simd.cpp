#include "kernels/elementwise/norms.h"

#include "kernels/elementwise/norm_parts.simd.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

struct Pair {
  Vec first;
  Vec second;
};

SOFTNPU_INLINE Pair operator+(Pair a, Pair b) { return {a.first + b.first, a.second + b.second}; }
SOFTNPU_INLINE Pair operator*(Pair a, Vec b) { return {a.first * b, a.second * b}; }

SOFTNPU_INLINE Vec across_lanes(Vec sums) { return splat(sum_of_lanes(sums)); }
SOFTNPU_INLINE Pair across_lanes(Pair sums) {
  return {across_lanes(sums.first), across_lanes(sums.second)};
}

// The elements that share a statistic: `count` runs of `length`, which start `step` apart. With
// kColumns a run is at most one vector, and each of its lanes has a statistic of its own.
template <bool kColumns>
struct Runs {
  int64_t first;
  int64_t count;
  int64_t step;
  int64_t length;

  int64_t statistics() const { return kColumns ? length : 1; }
  float elements() const { return static_cast<float>(kColumns ? count : count * length); }

  // The first few elements of each statistic.
  Runs sample() const {
    return {first, lesser(count, kColumns || length < 64 ? 16 : 1), step, lesser(length, 64)};
  }

  // For an array with an entry for each statistic.
  template <class T>
  SOFTNPU_INLINE Vec get(const T* from) const {
    return kColumns ? load_first(from, length) : splat(to_float(*from));
  }
  SOFTNPU_INLINE void put(float* to, Vec value) const {
    if constexpr (kColumns) {
      store_first(to, value, length);
    } else {
      *to = value[0];
    }
  }

  // These two call body(start of a run, place in it).

  template <class Body>
  SOFTNPU_INLINE void for_each(const Body& body) const {
    for (int64_t run = 0; run < count; ++run) {
      for_each_vector(0, length, [&, start = first + run * step](auto at) { body(start, at); });
    }
  }

  template <class Body>
  SOFTNPU_INLINE auto sum(const Body& body) const {
    constexpr int64_t kBlock = 64;
    decltype(body(first, Whole{0})) total{};
    for (int64_t begin = 0; begin < count; begin += kBlock) {
      decltype(total) block{};
      for (int64_t run = begin; run < lesser(count, begin + kBlock); ++run) {
        const auto term = [&, start = first + run * step](auto at) { return body(start, at); };
        if constexpr (kColumns) {
          block = block + term(Last{0, length});
        } else {
          block = block + lane_sums(length, term);
        }
      }
      total = total + block;
    }
    return kColumns ? total : across_lanes(total);
  }
};

// The mean, as a correction of a guess. It is exact for equal elements if the guess is one of them.
template <class T, bool kColumns>
SOFTNPU_INLINE Vec mean_near(Vec guess, const T* in, const Runs<kColumns>& runs) {
  const auto distance = [=](int64_t run, auto at) { return at.where(at.get(in + run) - guess, 0); };
  return guess + runs.sum(distance) / runs.elements();
}

struct Moments {
  double mean;
  double variance;
};

template <class T>
[[gnu::noinline]] Moments moments_in_float64(const T* in, Runs<false> runs) {
  const auto mean_of = [&](auto term) {
    double sum = 0;
    for (int64_t run = 0; run < runs.count; ++run) {
      for (int64_t i = 0; i < runs.length; ++i) {
        sum += term(to_float(in[runs.first + run * runs.step + i]));
      }
    }
    return sum / static_cast<double>(runs.count * runs.length);
  };
  const double mean = mean_of([](double x) { return x; });
  return {mean, mean_of([=](double x) { return (x - mean) * (x - mean); })};
}

// The mean and the variance, in one pass. They are accurate if the guess is within about a standard
// deviation of the mean.
template <class T, bool kColumns>
SOFTNPU_INLINE Pair moments_near(Vec guess, const T* in, const Runs<kColumns>& runs) {
  const Pair sums = runs.sum([=](int64_t run, auto at) {
    const Vec distance = at.where(at.get(in + run) - guess, 0);
    return Pair{distance, distance * distance};
  });
  const Pair means = sums * splat(1 / runs.elements());
  return {guess + means.first, means.second - means.first * means.first};
}

// Writes the statistics of `runs`, from `index` on.
template <class T, bool kColumns>
SOFTNPU_INLINE void measure(const Norm& norm, const NormOutput& output, const Runs<kColumns>& runs,
                            int64_t index) {
  const auto* in = static_cast<const T*>(norm.in);
  const Vec guess = mean_near(runs.get(in + runs.first), in, runs.sample());
  Pair moments = moments_near(guess, in, runs);
  const Vec excess = (moments.first - guess) * (moments.first - guess) - moments.second;
  if (kColumns ? sum_of_lanes(keep(splat(1), excess > 0)) > 0 : excess[0] > 0) {
    moments = moments_near(moments.first, in, runs);
  }
  const auto epsilon = static_cast<float>(output.epsilon);
  for (int64_t lane = 0; lane < runs.statistics(); ++lane) {
    float mean = moments.first[lane];
    float variance = moments.second[lane];
    float rstd = 0;
    if (variance >= 0 && is_safe_mean_square(variance + epsilon)) [[likely]] {
      rstd = 1 / __builtin_sqrtf(variance + epsilon);
    } else {
      const Moments exact = moments_in_float64(
          in, {runs.first + lane, runs.count, runs.step, kColumns ? 1 : runs.length});
      const double spread = __builtin_sqrt(exact.variance + output.epsilon);
      mean = static_cast<float>(exact.mean);
      variance = static_cast<float>(exact.variance);
      // PyTorch's batch norm, alone among its norms, takes 0 / 0 as 0.
      rstd = norm.over_batch && spread == 0 ? 0 : static_cast<float>(1 / spread);
    }
    norm.mean[index + lane] = mean;
    norm.rstd[index + lane] = rstd;
    if (output.variance != nullptr) {
      output.variance[index + lane] = variance;
    }
  }
}

// A group of channels in some images, or with kColumns a vector of channels in all of them.
template <bool kColumns>
struct Group {
  Group(const Norm& norm, int64_t images, int64_t number)
      : size(kColumns ? 1 : norm.channels / norm.groups),
        part(kColumns ? 0 : number / norm.groups),
        channel(kColumns ? number * kLanes : (number - part * norm.groups) * size),
        statistic(norm.over_batch ? channel : number),
        all{(part * images * norm.channels + channel) * norm.pixels, images,
            norm.channels * norm.pixels,
            kColumns ? lesser(kLanes, norm.channels - channel) : size * norm.pixels},
        plane_length(kColumns ? all.length : norm.pixels) {}

  Runs<kColumns> planes(int64_t member) const {
    return {all.first + member * plane_length, all.count, all.step, plane_length};
  }

  int64_t size;
  int64_t part;  // of the batch
  int64_t channel;
  int64_t statistic;
  Runs<kColumns> all;
  int64_t plane_length;
};

// Calls body(group) for each group of `images` images, on all threads.
template <class Body>
void for_each_group(const Norm& norm, int64_t images, const Cores& cores, const Body& body) {
  const auto walk = [&]<bool kColumns>(int64_t count) {
    for_each_run(cores, count, 1, norm.batch * norm.channels * norm.pixels / greater(1, count),
                 [&](int64_t begin, int64_t end) {
                   for (int64_t number = begin; number < end; ++number) {
                     body(Group<kColumns>(norm, images, number));
                   }
                 });
  };
  if (norm.pixels == 1) {
    walk.template operator()<true>(ceil_div(norm.channels, kLanes));
  } else {
    walk.template operator()<false>(norm.batch / images * norm.groups);
  }
}

// Then a group is one row, along which the gain varies.
bool has_rows(const Norm& norm) { return norm.pixels == 1 && !norm.over_batch; }

struct Affine {
  const float* gain;
  const float* bias;
};

template <class T>
void normalize_rows(const Norm& norm, const NormOutput& output, Affine affine, int64_t begin,
                    int64_t end) {
  const int64_t width = norm.channels / norm.groups;
  for (int64_t row = begin; row < end; ++row) {
    measure<T>(norm, output, Runs<false>{row * width, 1, 0, width}, row);
    const int64_t channel = norm.groups == 1 ? 0 : row % norm.groups * width;
    const T* in = static_cast<const T*>(norm.in) + row * width;
    T* out = static_cast<T*>(output.out) + row * width;
    const float mean = norm.mean[row];
    const float rstd = norm.rstd[row];
    for_each_vector(0, width, [=](auto at) {
      at.put(out, fma((at.get(in) - mean) * rstd, at.get(affine.gain + channel),
                      at.get(affine.bias + channel)));
    });
  }
}

template <class T, bool kColumns>
void normalize_group(const Norm& norm, const NormOutput& output, Affine affine,
                     const Group<kColumns> group) {
  if (!norm.frozen) {
    measure<T>(norm, output, group.all, group.statistic);
  }
  const auto* in = static_cast<const T*>(norm.in);
  auto* out = static_cast<T*>(output.out);
  const Vec mean = group.all.get(norm.mean + group.statistic);
  const Vec rstd = group.all.get(norm.rstd + group.statistic);
  for (int64_t member = 0; member < group.size; ++member) {
    const Vec scale = rstd * group.all.get(affine.gain + group.channel + member);
    const Vec bias = group.all.get(affine.bias + group.channel + member);
    group.planes(member).for_each([=](int64_t run, auto at) {
      at.put(out + run, fma(at.get(in + run) - mean, scale, bias));
    });
  }
}

// With unit = (in - mean) * rstd and slope = dy * gain, both of these compute
//   dx = (slope - mean(slope) - unit * mean(slope * unit)) * rstd
// A row of `sums` has the gain's gradient and then the bias's, for a part of the batch.

template <class T>
void differentiate_rows(const Norm& norm, const NormGradients& gradients, const float* gains,
                        float* sums, int64_t begin, int64_t end) {
  const int64_t width = norm.channels / norm.groups;
  for (int64_t row = begin; row < end; ++row) {
    const Runs<false> runs{0, 1, 0, width};
    const int64_t channel = norm.groups == 1 ? 0 : row % norm.groups * width;
    const T* in = static_cast<const T*>(norm.in) + row * width;
    const T* dy = static_cast<const T*>(gradients.out) + row * width;
    if (gradients.mean_is_rounded) {
      runs.put(norm.mean + row, mean_near(splat(norm.mean[row]), in, runs));
    }
    const float mean = norm.mean[row];
    const float rstd = norm.rstd[row];
    const float* gain = gains + channel;
    float* to_gain = sums + channel;
    float* to_bias = to_gain + norm.channels;
    const auto unit_at = [=](auto at) { return at.where((at.get(in) - mean) * rstd, 0); };
    const Pair totals = runs.sum([=](int64_t, auto at) {
      const Vec unit = unit_at(at);
      const Vec gradient = at.get(dy);
      const Vec slope = gradient * at.get(gain);
      at.put(to_gain, fma(gradient, unit, at.get(to_gain)));
      at.put(to_bias, gradient + at.get(to_bias));
      return Pair{slope, slope * unit};
    });
    if (gradients.in != nullptr) {
      T* dx = static_cast<T*>(gradients.in) + row * width;
      const float level = totals.first[0] / runs.elements();
      const float along = totals.second[0] / runs.elements();
      for_each_vector(0, width, [=](auto at) {
        at.put(dx, (at.get(dy) * at.get(gain) - level - unit_at(at) * along) * rstd);
      });
    }
  }
}

template <class T, bool kColumns>
void differentiate_group(const Norm& norm, const NormGradients& gradients, const float* gains,
                         float* sums, const Group<kColumns> group) {
  const Runs<kColumns>& all = group.all;
  const auto* in = static_cast<const T*>(norm.in);
  const auto* dy = static_cast<const T*>(gradients.out);
  auto* dx = static_cast<T*>(gradients.in);
  if (gradients.mean_is_rounded) {
    all.put(norm.mean + group.statistic, mean_near(all.get(norm.mean + group.statistic), in, all));
  }
  const Vec mean = all.get(norm.mean + group.statistic);
  const Vec rstd = all.get(norm.rstd + group.statistic);
  const auto unit_at = [=](int64_t run, auto at) {
    return at.where((at.get(in + run) - mean) * rstd, 0);
  };
  float* to_gain = sums + 2 * group.part * norm.channels + group.channel;
  Pair totals{};
  for (int64_t member = 0; member < group.size; ++member) {
    const Pair own = group.planes(member).sum([=](int64_t run, auto at) {
      const Vec gradient = at.get(dy + run);
      return Pair{gradient, gradient * unit_at(run, at)};
    });
    all.put(to_gain + member, own.second);
    all.put(to_gain + norm.channels + member, own.first);
    totals = totals + own * all.get(gains + group.channel + member);
  }
  const Vec level = totals.first / all.elements();
  const Vec along = totals.second / all.elements();
  for (int64_t member = 0; dx != nullptr && member < group.size; ++member) {
    const Vec gain = all.get(gains + group.channel + member);
    group.planes(member).for_each([=, frozen = norm.frozen](int64_t run, auto at) {
      const Vec slope = at.get(dy + run) * gain;
      at.put(dx + run, (frozen ? slope : slope - level - unit_at(run, at) * along) * rstd);
    });
  }
}

}  // namespace

void normalize(const Norm& norm, const NormOutput& output, const Cores& cores) {
  const WideGain gain(norm.gain, norm.channels, 1);
  const WideGain bias(output.bias, norm.channels, 0);
  const Affine affine{gain.floats(), bias.floats()};
  with_floating_type(norm.type, [&]<class T>(T) {
    if (has_rows(norm)) {
      for_each_run(
          cores, norm.batch * norm.groups, 1, norm.channels / norm.groups,
          [&](int64_t begin, int64_t end) { normalize_rows<T>(norm, output, affine, begin, end); });
      return;
    }
    // With nothing to measure, planes are taken in the order of memory.
    const bool by_image = !norm.over_batch || (norm.frozen && norm.pixels > 1);
    for_each_group(norm, by_image ? 1 : norm.batch, cores,
                   [&](auto group) { normalize_group<T>(norm, output, affine, group); });
  });
}

void differentiate_norm(const Norm& norm, const NormGradients& gradients, const Cores& cores) {
  const WideGain gain(norm.gain, norm.channels, 1);
  const int64_t images = norm.over_batch ? norm.batch : 1;
  const int64_t parts =
      has_rows(norm) ? gradient_blocks(norm.batch, norm.channels) : norm.batch / images;
  const int64_t stride = 2 * norm.channels;
  const Scratch sums = Scratch::of_floats(parts * stride);
  with_floating_type(norm.type, [&]<class T>(T) {
    if (!has_rows(norm)) {
      for_each_group(norm, images, cores, [&](auto group) {
        differentiate_group<T>(norm, gradients, gain.floats(), sums.floats(), group);
      });
      return;
    }
    const int64_t rows = norm.batch * norm.groups;
    cores.for_each(parts, [&](int64_t part) {
      float* own = sums.floats() + part * stride;
      std::memset(own, 0, stride * sizeof(float));
      differentiate_rows<T>(norm, gradients, gain.floats(), own, rows * part / parts,
                            rows * (part + 1) / parts);
    });
  });
  add_rows(gradients.gain, sums.floats(), parts, stride, norm.channels);
  add_rows(gradients.bias, sums.floats() + norm.channels, parts, stride, norm.channels);
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
