// Vectors of bytes, and transposes in registers. All but the streaming store is
// generic in the vector's width.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace softnpu::kernels::SOFTNPU_ISA::bytes {

// Shuffles are cheap inside a lane of 16 bytes, and costly across lanes.
inline constexpr int kLane = 16;
inline constexpr int kCacheLine = 64;
#if defined(__AVX512F__)
inline constexpr int kLanes = 4;
#elif defined(__AVX2__)
inline constexpr int kLanes = 2;
#else
inline constexpr int kLanes = 1;
#endif

template <class Item, int kBytes>
struct VectorOf {
  using Type [[gnu::vector_size(kBytes)]] = Item;
};
template <class Item, int kBytes>
using Vector = typename VectorOf<Item, kBytes>::Type;

template <class Value>
[[gnu::always_inline]] inline Value load(const std::byte* from) {
  Value value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
[[gnu::always_inline]] inline void store(std::byte* to, Value value) {
  std::memcpy(to, &value, sizeof value);
}

// Through vectors, since compilers split a fixed memcpy into narrow moves.
template <int kBytes>
[[gnu::always_inline]] inline void move(std::byte* to, const std::byte* from) {
  constexpr int kStep = kBytes < kLane * kLanes ? kBytes : kLane * kLanes;
  for (int i = 0; i < kBytes; i += kStep) {
    store(to + i, load<Vector<uint8_t, kStep>>(from + i));
  }
}

// Fewer than 2 * kBytes bytes, in two moves that may overlap.
template <int kBytes = kCacheLine / 2>
[[gnu::always_inline]] inline void move_short(std::byte* to, const std::byte* from, int64_t count) {
  if (count >= kBytes) {
    move<kBytes>(to, from);
    move<kBytes>(to + count - kBytes, from + count - kBytes);
  } else if constexpr (kBytes > 1) {
    move_short<kBytes / 2>(to, from, count);
  }
}

template <class Items>
[[gnu::always_inline]] inline void store_lane(std::byte* to, Items items, int lane) {
  const auto words = reinterpret_cast<Vector<uint64_t, sizeof(Items)>>(items);
  store(to, Vector<uint64_t, kLane>{words[2 * lane], words[2 * lane + 1]});
}

// `to` is the start of a cache line.
[[gnu::always_inline]] inline void stream_line(std::byte* to, const std::byte* from) {
  for (int i = 0; i < kCacheLine; i += kLane * kLanes) {
#if defined(__AVX512F__)
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + i), load<__m512i>(from + i));
#elif defined(__AVX2__)
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + i), load<__m256i>(from + i));
#elif defined(__SSE2__)
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + i), load<__m128i>(from + i));
#else
    move<kLane>(to + i, from + i);
#endif
  }
}

// Each lane from its own address, `stride` apart.
template <class Item, int kCount>
[[gnu::always_inline]] inline Vector<Item, kLane * kCount> load_lanes(const std::byte* from,
                                                                      int64_t stride) {
  using Result = Vector<Item, kLane * kCount>;
  if constexpr (kCount == 1) {
    return load<Result>(from);
  } else {
    const auto low = load_lanes<uint64_t, kCount / 2>(from, stride);
    const auto high = load_lanes<uint64_t, kCount / 2>(from + stride * (kCount / 2), stride);
    if constexpr (kCount == 2) {
      return reinterpret_cast<Result>(__builtin_shufflevector(low, high, 0, 1, 2, 3));
    } else {
      return reinterpret_cast<Result>(__builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7));
    }
  }
}

// In each lane, alternates the items of the low (kHalf = 0) or the high halves of `a` and `b`.
template <int kHalf, class Items, size_t... kIndex>
[[gnu::always_inline]] inline Items interleave(Items a, Items b, std::index_sequence<kIndex...>) {
  constexpr size_t kPerLane = kLane / sizeof a[0];
  constexpr auto source = [](size_t i) {
    return i - i % kPerLane + kHalf * kPerLane / 2 + i % kPerLane / 2 + i % 2 * sizeof...(kIndex);
  };
  return __builtin_shufflevector(a, b, source(kIndex)...);
}

// Transposes the square that each lane of the rows holds.
template <class Items, int kSide>
[[gnu::always_inline]] inline void transpose_lanes(Items (&rows)[kSide]) {
  constexpr auto kIndices = std::make_index_sequence<sizeof(Items) / sizeof rows[0][0]>();
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
    Items mixed[kSide];
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[i + kSide / 2], kIndices);
      mixed[2 * i + 1] = interleave<1>(rows[i], rows[i + kSide / 2], kIndices);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) {
      rows[i] = mixed[i];
    }
  }
}

}  // namespace softnpu::kernels::SOFTNPU_ISA::bytes
