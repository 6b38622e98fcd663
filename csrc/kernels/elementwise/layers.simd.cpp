#include "kernels/elementwise/layers.h"

#include <type_traits>

#include "kernels/elementwise/norm_parts.simd.h"
#include "kernels/scratch.h"
#include "kernels/simd/flat.h"
#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// `addend` may be null.
template <class T>
[[gnu::noinline]] float rstd_in_float64(const T* in, const T* addend, int64_t width,
                                        float epsilon) {
  double squares = 0;
  for (int64_t i = 0; i < width; ++i) {
    const double x = to_float(in[i]) + (addend == nullptr ? 0 : to_float(addend[i]));
    squares += x * x;
  }
  return static_cast<float>(1 / __builtin_sqrt(squares / static_cast<double>(width) + epsilon));
}

template <class T, bool kAdds>
void rms_norm_rows(const RmsNorm& work, const float* gain, int64_t begin, int64_t end) {
  const int64_t width = work.width;
  for (int64_t row = begin; row < end; ++row) {
    const T* in = static_cast<const T*>(work.in) + row * width;
    const T* addend = kAdds ? static_cast<const T*>(work.addend) + row * width : nullptr;
    T* sum = kAdds ? static_cast<T*>(work.sum) + row * width : nullptr;
    T* out = static_cast<T*>(work.out) + row * width;
    const auto value = [=](auto at) { return kAdds ? at.get(in) + at.get(addend) : at.get(in); };
    const Vec squares = lane_sums(width, [=](auto at) {
      const Vec x = value(at);
      return x * x;
    });
    const float mean_square = sum_of_lanes(squares) / static_cast<float>(width) + work.epsilon;
    const float rstd = is_safe_mean_square(mean_square)
                           ? 1 / __builtin_sqrtf(mean_square)
                           : rstd_in_float64(in, addend, width, work.epsilon);
    work.rstd[row] = rstd;
    for_each_vector(0, width, [=](auto at) {
      const Vec x = value(at);
      if constexpr (kAdds) {
        at.put(sum, x);
      }
      at.put(out, x * rstd * at.get(gain));
    });
  }
}

template <class T>
void rms_norm_gradient_rows(const RmsNormGradient& work, const float* gain, float* gain_gradient,
                            int64_t begin, int64_t end) {
  const int64_t width = work.width;
  for (int64_t row = begin; row < end; ++row) {
    const T* dy = static_cast<const T*>(work.out_gradient) + row * width;
    const T* in = static_cast<const T*>(work.in) + row * width;
    T* dx = static_cast<T*>(work.in_gradient) + row * width;
    const float rstd = work.rstd[row];
    const Vec products =
        lane_sums(width, [=](auto at) { return at.get(dy) * at.get(gain) * (at.get(in) * rstd); });
    const float along = sum_of_lanes(products) / static_cast<float>(width);
    for_each_vector(0, width, [=](auto at) {
      const Vec unit = at.get(in) * rstd;
      const Vec slope = at.get(dy);
      at.put(gain_gradient, fma(slope, unit, at.get(gain_gradient)));
      at.put(dx, (slope * at.get(gain) - unit * along) * rstd);
    });
  }
}

// 2^x for x in [0, 1]: the minimax polynomial, good to 1e-7.
SOFTNPU_INLINE Vec two_to_the(Vec x) {
  return polynomial(x, 0.00186713127F, 0.00901702776F, 0.055799915F, 0.24016445F, 0.693151312F,
                    1.0F);
}

// factor * sigmoid(x), in few steps, since SwiGLU is bound by them. e^-x may overflow, and gives 0.
SOFTNPU_INLINE Vec times_sigmoid(Vec factor, Vec x) {
  const Vec exponent = x * -1.44269504F;
#if defined(SOFTNPU_VEC_AVX512)
  const Vec fraction = _mm512_reduce_ps(exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return factor / (Vec(_mm512_maskz_scalef_ps(0xffff, two_to_the(fraction), exponent)) + 1);
#else
  // Adding it rounds to an integer in the low bits, plus the bias of a float's exponent.
  constexpr float kRounder = 0x1.8p23F + 127;
#if defined(SOFTNPU_VEC_AVX2)
  const Vec bounded = _mm256_min_ps(splat(128.5F), _mm256_max_ps(splat(-125), exponent));
#else
  const Vec bounded = -max(splat(-128.5F), -max(splat(-125), exponent));
#endif
  const Vec whole = (bounded - 0.5F) + kRounder;
  const Vec scale = bits_as<Vec>(bits_as<Bits>(whole) << 23);
  return factor / fma(two_to_the(bounded - (whole - kRounder)), scale, splat(1));
#endif
}

// Two vectors of bfloat16 as its even and its odd elements, which takes no shuffle either way.
struct Twins {
  Vec even;
  Vec odd;
};

SOFTNPU_INLINE Twins load_twins(const BFloat16* from) {
  const auto bits = load_raw<Bits>(from);
  return {bits_as<Vec>(bits << 16), bits_as<Vec>(bits & 0xffff0000)};
}

// A NaN must stem from bfloat16 operands: then its low bits are zero, and rounding leaves it one.
SOFTNPU_INLINE void store_twins(BFloat16* to, Vec even, Vec odd) {
  const auto rounded = [](Vec value) {
    const auto bits = bits_as<Bits>(value);
#if defined(SOFTNPU_VEC_AVX512)
    return (bits & 0x10000) != 0 ? bits + 0x8000 : bits + 0x7fff;
#else
    return bits + 0x7fff + (bits >> 16 & 1);
#endif
  };
  store_raw(to, rounded(even) >> 16 | (rounded(odd) & 0xffff0000));
}

SOFTNPU_INLINE Vec gated(Vec a, Vec b) { return times_sigmoid(a, a) * b; }

struct Slopes {
  Vec a;
  Vec b;
};

SOFTNPU_INLINE Slopes slopes_of_gated(Vec a, Vec b, Vec dy) {
  const Vec open = times_sigmoid(splat(1), a);
  const Vec slope = dy * open;
  return {slope * b * fma(a, 1 - open, splat(1)), slope * a};
}

// These take elements [begin, end) of one row.

template <class T>
void gate(T* out, const T* left, const T* right, int64_t begin, int64_t end) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    for (; begin + 2 * kLanes <= end; begin += 2 * kLanes) {
      const Twins a = load_twins(left + begin);
      const Twins b = load_twins(right + begin);
      store_twins(out + begin, gated(a.even, b.even), gated(a.odd, b.odd));
    }
  }
  for_each_vector(begin, end, [=](auto at) { at.put(out, gated(at.get(left), at.get(right))); });
}

template <class T>
void differentiate_gate(T* dx, const T* dy, const T* in, int64_t width, int64_t begin,
                        int64_t end) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    for (; begin + 2 * kLanes <= end; begin += 2 * kLanes) {
      const Twins a = load_twins(in + begin);
      const Twins b = load_twins(in + width + begin);
      const Twins slope = load_twins(dy + begin);
      const Slopes even = slopes_of_gated(a.even, b.even, slope.even);
      const Slopes odd = slopes_of_gated(a.odd, b.odd, slope.odd);
      store_twins(dx + begin, even.a, odd.a);
      store_twins(dx + width + begin, even.b, odd.b);
    }
  }
  for_each_vector(begin, end, [=](auto at) {
    const Slopes slopes = slopes_of_gated(at.get(in), at.get(in + width), at.get(dy));
    at.put(dx, slopes.a);
    at.put(dx + width, slopes.b);
  });
}

template <class T>
void gate_run(const Swiglu& work, int64_t begin, int64_t end) {
  const int64_t width = work.width;
  auto* out = static_cast<T*>(work.out);
  const auto* dy = static_cast<const T*>(work.out_gradient);
  while (begin < end) {
    const int64_t start = begin / width * width;
    const int64_t stop = lesser(width, end - start);
    const T* in = static_cast<const T*>(work.in) + 2 * start;
    if (dy == nullptr) {
      gate(out + start, in, in + width, begin - start, stop);
    } else {
      differentiate_gate(out + 2 * start, dy + start, in, width, begin - start, stop);
    }
    begin = start + width;
  }
}

template <class T>
SOFTNPU_INLINE void rotate_halves(T* out, const T* in, const T* cos, const T* sin, int64_t half,
                                  bool transposed) {
  const T* sin_for_low = transposed ? sin + half : sin;
  const T* sin_for_high = transposed ? sin : sin + half;
  const float sign = transposed ? -1 : 1;
  int64_t begin = 0;
  if constexpr (std::is_same_v<T, BFloat16>) {
    for (; begin + 2 * kLanes <= half; begin += 2 * kLanes) {
      const auto mix = [=](T* to, Twins own, const T* cosines, Twins other, const T* sines,
                           float by) {
        const Twins c = load_twins(cosines + begin);
        const Twins s = load_twins(sines + begin);
        store_twins(to + begin, own.even * c.even + other.even * by * s.even,
                    own.odd * c.odd + other.odd * by * s.odd);
      };
      const Twins low = load_twins(in + begin);
      const Twins high = load_twins(in + half + begin);
      mix(out, low, cos, high, sin_for_low, -sign);
      mix(out + half, high, cos + half, low, sin_for_high, sign);
    }
  }
  for_each_vector(begin, half, [=](auto at) {
    const Vec low = at.get(in);
    const Vec high = at.get(in + half);
    at.put(out, low * at.get(cos) - high * sign * at.get(sin_for_low));
    at.put(out + half, high * at.get(cos + half) + low * sign * at.get(sin_for_high));
  });
}

template <class T>
SOFTNPU_INLINE void rotate_neighbours(T* out, const T* in, const T* cos, const T* sin,
                                      int64_t width, bool transposed) {
  const Vec signs = (lane_numbers() & 1) != 0 ? splat(1) : splat(-1);
  const auto turned = [=](Vec x) { return shuffle<picks::swap_blocks<1>>(x, x) * signs; };
  for_each_vector(0, width, [=](auto at) {
    const Vec x = at.get(in);
    const Vec sine = at.get(sin);
    at.put(out, fma(x, at.get(cos), transposed ? -turned(x * sine) : turned(x) * sine));
  });
}

template <class T>
void rotate_rows(const Rotary work, int64_t begin, int64_t end) {
  int64_t inner = begin % work.sizes[2];
  int64_t middle = begin / work.sizes[2] % work.sizes[1];
  int64_t outer = begin / work.sizes[2] / work.sizes[1];
  const auto row_of = [&](const StridedRows& rows) {
    return static_cast<T*>(rows.data) + outer * rows.strides[0] + middle * rows.strides[1] +
           inner * rows.strides[2];
  };
  for (int64_t row = begin; row < end; ++row) {
    if (work.neighbours) {
      rotate_neighbours<T>(row_of(work.out), row_of(work.in), row_of(work.cos), row_of(work.sin),
                           work.width, work.transposed);
    } else {
      rotate_halves<T>(row_of(work.out), row_of(work.in), row_of(work.cos), row_of(work.sin),
                       work.width / 2, work.transposed);
    }
    if (++inner == work.sizes[2]) {
      inner = 0;
      if (++middle == work.sizes[1]) {
        middle = 0;
        ++outer;
      }
    }
  }
}

}  // namespace

void rms_norm(const RmsNorm& work, const Cores& cores) {
  const WideGain gain(work.gain, work.width, 1);
  with_floating_type(work.type, [&]<class T>(T) {
    const auto rows = work.addend != nullptr ? rms_norm_rows<T, true> : rms_norm_rows<T, false>;
    for_each_run(cores, work.rows, 1, work.width,
                 [&](int64_t begin, int64_t end) { rows(work, gain.floats(), begin, end); });
  });
}

void rms_norm_gradient(const RmsNormGradient& work, const Cores& cores) {
  const WideGain gain(work.gain, work.width, 1);
  const int64_t blocks = gradient_blocks(work.rows, work.width);
  const int64_t stride = round_up(work.width, 16);
  const Scratch memory = Scratch::of_floats(blocks * stride);
  float* sums = memory.floats();
  with_floating_type(work.type, [&]<class T>(T) {
    cores.for_each(blocks, [&](int64_t block) {
      std::memset(sums + block * stride, 0, stride * sizeof(float));
      rms_norm_gradient_rows<T>(work, gain.floats(), sums + block * stride,
                                work.rows * block / blocks, work.rows * (block + 1) / blocks);
    });
  });
  add_rows(work.gain_gradient, sums, blocks, stride, work.width);
}

void swiglu(const Swiglu& work, const Cores& cores) {
  with_floating_type(work.type, [&]<class T>(T) {
    for_each_run(cores, work.rows * work.width, 64, 2,
                 [&](int64_t begin, int64_t end) { gate_run<T>(work, begin, end); });
  });
}

void rotary(const Rotary& work, const Cores& cores) {
  const int64_t rows = work.sizes[0] * work.sizes[1] * work.sizes[2];
  if (rows == 0) {
    return;
  }
  with_floating_type(work.type, [&]<class T>(T) {
    for_each_run(cores, rows, 1, work.width,
                 [&](int64_t begin, int64_t end) { rotate_rows<T>(work, begin, end); });
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
