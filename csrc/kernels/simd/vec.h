// A vector of floats as wide as the instruction set's, and its loads and stores in every element
// type. Arithmetic, comparison, `?:` and `v[lane]` are the compiler's own.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "base/rounding.h"
#include "kernels/element.h"

#if defined(__AVX512F__)
#define SOFTNPU_VEC_AVX512
#include <immintrin.h>
#elif defined(__AVX2__)
#define SOFTNPU_VEC_AVX2
#include <immintrin.h>
#elif defined(__aarch64__)
#define SOFTNPU_VEC_NEON
#include <arm_neon.h>
#endif

#define SOFTNPU_INLINE [[gnu::always_inline]] inline
// For a loop over registers.
#define SOFTNPU_UNROLL _Pragma("GCC unroll 16")

namespace softnpu::kernels::SOFTNPU_ISA {

#if defined(SOFTNPU_VEC_AVX512)
inline constexpr int64_t kLanes = 16;
inline constexpr int kRegisters = 32;
#elif defined(SOFTNPU_VEC_AVX2)
inline constexpr int64_t kLanes = 8;
inline constexpr int kRegisters = 16;
#elif defined(SOFTNPU_VEC_NEON)
inline constexpr int64_t kLanes = 4;
inline constexpr int kRegisters = 32;
#else
inline constexpr int64_t kLanes = 4;
inline constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // and what comparisons give
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Quad = float __attribute__((vector_size(16)));

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t greater(int64_t a, int64_t b) { return a < b ? b : a; }

template <class To, class From>
SOFTNPU_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V>
SOFTNPU_INLINE V load_raw(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
SOFTNPU_INLINE void store_raw(void* to, V value) {
  std::memcpy(to, &value, sizeof(V));
}

// For a pointer that steps through an unrolled loop. GCC otherwise works out each of its values
// beforehand, and spills them.
template <class T>
SOFTNPU_INLINE void keep_in_one_register(T*& pointer) {
  asm volatile("" : "+r"(pointer));
}

// Subtracting zero, unlike adding it, changes no value, so it compiles to nothing.
SOFTNPU_INLINE Vec splat(float value) { return value - Vec{}; }

// 0, 1, 2, ...
SOFTNPU_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_raw<Ints>(kNumbers);
}

// Zero in the lanes where `mask` is.
SOFTNPU_INLINE Vec keep(Vec value, Ints mask) { return bits_as<Vec>(bits_as<Ints>(value) & mask); }

// a * b + c
SOFTNPU_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(SOFTNPU_VEC_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(SOFTNPU_VEC_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(SOFTNPU_VEC_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// sum += a * b, in sum's own register. In an unrolled loop that fills the registers, GCC otherwise
// moves the sums about and spills some.
SOFTNPU_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if (defined(SOFTNPU_VEC_AVX512) || defined(SOFTNPU_VEC_AVX2)) && !defined(__clang__)
  Vec held = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(held) : "v"(a), "v"(b));
  sum = held;
#elif defined(SOFTNPU_VEC_NEON) && !defined(__clang__)
  Vec held = sum;
  asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(held) : "w"(a), "w"(b));
  sum = held;
#else
  sum = fma(a, b, sum);
#endif
}

// The same with one float for every lane of `a`, which NEON need not spread first.
SOFTNPU_INLINE void add_product(Vec& sum, float a, Vec b) {
#if defined(SOFTNPU_VEC_NEON) && !defined(__clang__)
  Vec held = sum;
  asm volatile("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(held) : "w"(a), "w"(b));
  sum = held;
#else
  add_product(sum, splat(a), b);
#endif
}

// `b` where either is NaN.
SOFTNPU_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

SOFTNPU_INLINE Bits widen(Shorts value) {
#if defined(SOFTNPU_VEC_AVX512)
  return bits_as<Bits>(_mm512_maskz_cvtepu16_epi32(0xffff, bits_as<__m256i>(value)));
#elif defined(SOFTNPU_VEC_AVX2)
  return bits_as<Bits>(_mm256_cvtepu16_epi32(bits_as<__m128i>(value)));
#elif defined(SOFTNPU_VEC_NEON)
  return vmovl_u16(value);
#else
  return __builtin_convertvector(value, Bits);
#endif
}

// Every lane must fit in 16 bits.
SOFTNPU_INLINE Shorts narrow(Bits value) {
#if defined(SOFTNPU_VEC_AVX2)
  const auto whole = bits_as<__m256i>(value);
  return bits_as<Shorts>(
      _mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
#elif defined(SOFTNPU_VEC_NEON)
  return vmovn_u32(value);
#else
  return __builtin_convertvector(value, Shorts);
#endif
}

// Loads and stores need no alignment. Stores round to nearest, ties to even.

SOFTNPU_INLINE Vec load(const float* from) { return load_raw<Vec>(from); }

SOFTNPU_INLINE Vec load(const BFloat16* from) {
  return bits_as<Vec>(widen(load_raw<Shorts>(from)) << 16);
}

SOFTNPU_INLINE Vec load(const Float16* from) {
#if defined(SOFTNPU_VEC_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, load_raw<__m256i>(from));
#elif defined(SOFTNPU_VEC_AVX2)
  return _mm256_cvtph_ps(load_raw<__m128i>(from));
#elif defined(SOFTNPU_VEC_NEON)
  return vcvt_f32_f16(load_raw<float16x4_t>(from));
#else
  const Bits half = widen(load_raw<Shorts>(from));
  const Bits magnitude = half & 0x7fff;
  const Bits normal = (magnitude << 13) + (112U << 23);
  const Bits special = normal + (112U << 23);
  const Vec subnormal = __builtin_convertvector(bits_as<Ints>(magnitude), Vec) * 0x1p-24F;
  const Bits large = magnitude >= 0x7c00 ? special : normal;
  return bits_as<Vec>((magnitude < 0x400 ? bits_as<Bits>(subnormal) : large) | (half & 0x8000)
                                                                                   << 16);
#endif
}

SOFTNPU_INLINE Vec load(const int8_t* from) {
#if defined(SOFTNPU_VEC_AVX512)
  const auto whole = bits_as<Ints>(_mm512_maskz_cvtepi8_epi32(0xffff, load_raw<__m128i>(from)));
#elif defined(SOFTNPU_VEC_AVX2)
  const auto whole =
      bits_as<Ints>(_mm256_cvtepi8_epi32(_mm_set_epi64x(0, load_raw<int64_t>(from))));
#elif defined(SOFTNPU_VEC_NEON)
  const int8x8_t bytes = vcreate_s8(load_raw<uint32_t>(from));
  const Ints whole = vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
#else
  const Ints whole = __builtin_convertvector(load_raw<Bytes>(from), Ints);
#endif
  return __builtin_convertvector(whole, Vec);
}

SOFTNPU_INLINE void store(float* to, Vec value) { store_raw(to, value); }

SOFTNPU_INLINE void store(BFloat16* to, Vec value) {
  const auto bits = bits_as<Bits>(value);
  const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const Ints is_nan = bits_as<Ints>(bits & 0x7fffffff) > 0x7f800000;
  store_raw(to, narrow(is_nan ? Bits{} + 0x7fc0 : rounded));
}

SOFTNPU_INLINE void store(Float16* to, Vec value) {
#if defined(SOFTNPU_VEC_AVX512)
  store_raw(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(SOFTNPU_VEC_AVX2)
  store_raw(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(SOFTNPU_VEC_NEON)
  store_raw(to, vcvt_f16_f32(value));
#else
  const auto bits = bits_as<Bits>(value);
  const Bits magnitude = bits & 0x7fffffff;
  const Bits normal = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Adding a half leaves a subnormal's rounded bits at the bottom of the mantissa.
  const Bits subnormal = bits_as<Bits>(bits_as<Vec>(magnitude) + 0.5F) - (126U << 23);
  const Bits special = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits finite = magnitude < (113U << 23) ? subnormal : normal;
  store_raw(to, narrow((magnitude >= (143U << 23) ? special : finite) | (bits >> 16 & 0x8000)));
#endif
}

// Copies up to kLanes elements in pieces of fixed size, which need no call.
template <class T>
SOFTNPU_INLINE void copy_few(T* to, const T* from, int64_t count) {
  SOFTNPU_UNROLL
  for (int64_t piece = kLanes; piece > 0; piece /= 2) {
    if ((count & piece) != 0) {
      std::memcpy(to, from, piece * sizeof(T));
      to += piece;
      from += piece;
    }
  }
}

// These touch `count` elements, at most kLanes. The other lanes load as zero.

template <class T>
SOFTNPU_INLINE Vec load_first(const T* from, int64_t count) {
  T lanes[kLanes] = {};
#if defined(SOFTNPU_VEC_AVX512)
  const auto mask = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (sizeof(T) == 4) {
    store_raw(lanes, _mm512_maskz_loadu_ps(mask, from));
  } else if constexpr (sizeof(T) == 2) {
    store_raw(lanes, _mm256_maskz_loadu_epi16(mask, from));
  } else {
    store_raw(lanes, _mm_maskz_loadu_epi8(mask, from));
  }
#elif defined(SOFTNPU_VEC_AVX2)
  // A vector that is read back from smaller stores has to wait for them.
  const auto words = static_cast<int32_t>(count * sizeof(T) / 4);
  const auto mask = bits_as<__m256i>(lane_numbers() < words);
  if constexpr (sizeof(T) == 4) {
    store_raw(lanes, _mm256_maskload_ps(from, mask));
  } else if constexpr (sizeof(T) == 2) {
    __m128i pairs =
        _mm_maskload_epi32(reinterpret_cast<const int*>(from), _mm256_castsi256_si128(mask));
    if (count % 2 != 0) {
      const auto place = bits_as<__m256i>(lane_numbers() == words);
      pairs |= _mm256_castsi256_si128(place) & _mm_set1_epi32(load_raw<uint16_t>(from + count - 1));
    }
    store_raw(lanes, pairs);
  } else {
    copy_few(lanes, from, count);
  }
#else
  copy_few(lanes, from, count);
#endif
  return load(lanes);
}

template <class T>
SOFTNPU_INLINE void store_first(T* to, Vec value, int64_t count) {
  T lanes[kLanes];
  store(lanes, value);
#if defined(SOFTNPU_VEC_AVX512)
  const auto mask = static_cast<__mmask16>((1U << count) - 1);
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, mask, load_raw<__m512>(lanes));
  } else {
    _mm256_mask_storeu_epi16(to, mask, load_raw<__m256i>(lanes));
  }
#else
  copy_few(to, lanes, count);
#endif
}

template <class T>
SOFTNPU_INLINE Vec load_strided(const T* from, int64_t stride, int64_t count) {
  T lanes[kLanes] = {};
  for (int64_t lane = 0; lane < count; ++lane) {
    lanes[lane] = from[lane * stride];
  }
  return load(lanes);
}

template <class T>
SOFTNPU_INLINE void store_strided(T* to, int64_t stride, Vec value, int64_t count) {
  T lanes[kLanes];
  store(lanes, value);
  for (int64_t lane = 0; lane < count; ++lane) {
    to[lane * stride] = lanes[lane];
  }
}

SOFTNPU_INLINE float to_float(float value) { return value; }

SOFTNPU_INLINE float to_float(BFloat16 value) { return bits_as<float>(uint32_t{value.bits} << 16); }

SOFTNPU_INLINE float to_float(Float16 value) {
  const Shorts lanes = Shorts{} + value.bits;
  return load(reinterpret_cast<const Float16*>(&lanes))[0];
}

// Converts `count` elements between any two types that load and store.
template <class To, class From>
SOFTNPU_INLINE void convert(To* to, const From* from, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(to + i, load(from + i));
  }
  if (i < count) {
    store_first(to + i, load_first(from + i, count - i), count - i);
  }
}

// Lane i of the result is lane kPick(i) of `a` and `b` laid end to end.
template <auto kPick>
SOFTNPU_INLINE Vec shuffle(Vec a, Vec b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, kPick(kLane)...);
  }(std::make_integer_sequence<int, kLanes>());
}

namespace picks {
template <int kHalf>
constexpr int zip_in_quads(int lane) {
  return lane / 4 * 4 + kHalf * 2 + lane % 4 / 2 + lane % 2 * int{kLanes};
}
template <int kSize, int kHalf>
constexpr int zip_blocks(int lane) {
  return (lane & ~kSize) + kHalf * kSize + ((lane & kSize) != 0 ? int{kLanes} : 0);
}
template <int kSize>
constexpr int swap_blocks(int lane) {
  return lane ^ kSize;
}
template <int kFirst>
constexpr int every_other(int lane) {
  return 2 * lane + kFirst;
}
}  // namespace picks

// Transposes four vectors within each group of four lanes.
SOFTNPU_INLINE void transpose_quads(Vec* v) {
  const Vec low01 = shuffle<picks::zip_in_quads<0>>(v[0], v[1]);
  const Vec high01 = shuffle<picks::zip_in_quads<1>>(v[0], v[1]);
  const Vec low23 = shuffle<picks::zip_in_quads<0>>(v[2], v[3]);
  const Vec high23 = shuffle<picks::zip_in_quads<1>>(v[2], v[3]);
  v[0] = shuffle<picks::zip_blocks<2, 0>>(low01, low23);
  v[1] = shuffle<picks::zip_blocks<2, 1>>(low01, low23);
  v[2] = shuffle<picks::zip_blocks<2, 0>>(high01, high23);
  v[3] = shuffle<picks::zip_blocks<2, 1>>(high01, high23);
}

// Transposes kLanes vectors.
template <int kSize = 2>
SOFTNPU_INLINE void transpose(Vec* v) {
  SOFTNPU_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if constexpr (kSize == 2) {
      if (i % 4 == 0) {
        transpose_quads(v + i);
      }
    } else if ((i & kSize) == 0) {
      const Vec low = shuffle<picks::zip_blocks<kSize, 0>>(v[i], v[i + kSize]);
      v[i + kSize] = shuffle<picks::zip_blocks<kSize, 1>>(v[i], v[i + kSize]);
      v[i] = low;
    }
  }
  if constexpr (kSize < kLanes / 2) {
    transpose<2 * kSize>(v);
  }
}

// Combines lanes that are kLeast or more apart, leaving the result in all of them.
template <int kLeast, int kSize = kLanes / 2, class Combine>
SOFTNPU_INLINE Vec fold(Vec v, Combine combine) {
  if constexpr (kSize < kLeast) {
    return v;
  } else {
    return fold<kLeast, kSize / 2>(combine(v, shuffle<picks::swap_blocks<kSize>>(v, v)), combine);
  }
}

SOFTNPU_INLINE float sum_of_lanes(Vec v) {
  return fold<1>(v, [](Vec a, Vec b) { return a + b; })[0];
}

// May miss a NaN.
SOFTNPU_INLINE float max_of_lanes(Vec v) {
  return fold<1>(v, [](Vec a, Vec b) { return max(a, b); })[0];
}

// sum_of_lanes of four vectors, which it overwrites.
SOFTNPU_INLINE Quad sums_of_lanes(Vec* v) {
  transpose_quads(v);
  const Vec sums = fold<4>((v[0] + v[1]) + (v[2] + v[3]), [](Vec a, Vec b) { return a + b; });
  return __builtin_shufflevector(sums, sums, 0, 1, 2, 3);
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
