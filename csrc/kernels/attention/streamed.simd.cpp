#include "kernels/attention/streamed.simd.h"

#include "kernels/simd/flat.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// Rows whose sums for four keys, or for four vectors of a value, fit in the registers.
constexpr int kMostRows = kRegisters / 8;
// The keys that all the rows use before the next are read. As many are fetched ahead: pages and
// interleaved heads defeat the processor's own prefetching.
constexpr int64_t kBatch = 16;
constexpr int64_t kLine = 64;

// The address of each key. The last one repeats, so that no loop has to stop short.
class Addresses {
 public:
  Addresses(const KeyRows& array, Span keys) {
    array.list_addresses(keys, list_);
    for (int64_t key = keys.size(); key < keys.size() + kSpare; ++key) {
      list_[key] = list_[keys.size() - 1];
    }
  }

  const void* const* from(int64_t key) const { return list_ + key; }

 private:
  static constexpr int64_t kSpare = kBatch + 4;
  const void* list_[kHeldKeys + kSpare];
};

// Calls body.operator()<n>(first) for runs of n rows that make up [first, count).
template <int kRows = kMostRows, class Body>
SOFTNPU_INLINE void for_each_group(int64_t first, int64_t count, const Body& body) {
  for (; first + kRows <= count; first += kRows) {
    body.template operator()<kRows>(first);
  }
  if constexpr (kRows > 1) {
    for_each_group<kRows / 2>(first, count, body);
  }
}

template <class T, int kRows>
[[gnu::noinline]] void multiply_keys(const void* const* keys, int64_t count, int64_t width,
                                     const float* queries, int64_t stride, float* scores,
                                     bool add) {
  for (int64_t key = 0; key < count; key += 4) {
    Vec sums[kRows][4] = {};
    const auto step = [&](auto place) __attribute__((always_inline)) {
      SOFTNPU_UNROLL
      for (int k = 0; k < 4; ++k) {
        __builtin_prefetch(static_cast<const T*>(keys[key + k + kBatch]) + place.at);
        const Vec part = place.get(static_cast<const T*>(keys[key + k]));
        SOFTNPU_UNROLL
        for (int row = 0; row < kRows; ++row) {
          sums[row][k] = fma(part, load(queries + row * stride + place.at), sums[row][k]);
        }
      }
    };
    for_each_vector(0, width, step);
    SOFTNPU_UNROLL
    for (int row = 0; row < kRows; ++row) {
      float* to = scores + row * kScoreStride + key;
      const Quad four = sums_of_lanes(sums[row]);
      store_raw(to, add ? four + load_raw<Quad>(to) : four);
    }
  }
}

// Adds to kVectors vectors of each row's sums, from `place` on.
template <class T, int kRows, int kVectors, class Place>
SOFTNPU_INLINE void add_columns(const void* const* values, int64_t count, Place place,
                                const float* weights, float* sums, int64_t stride) {
  Vec tile[kRows][kVectors] = {};
  for (int64_t key = 0; key < count; ++key) {
    SOFTNPU_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v * kLanes * sizeof(T) % kLine == 0) {
        __builtin_prefetch(static_cast<const T*>(values[key + kBatch]) + place.at + v * kLanes);
      }
      const Vec part = place.get(static_cast<const T*>(values[key]) + v * kLanes);
      SOFTNPU_UNROLL
      for (int row = 0; row < kRows; ++row) {
        tile[row][v] = fma(part, splat(weights[row * kScoreStride + key]), tile[row][v]);
      }
    }
  }
  SOFTNPU_UNROLL
  for (int row = 0; row < kRows; ++row) {
    SOFTNPU_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      float* to = sums + row * stride + place.at + v * kLanes;
      store(to, load(to) + tile[row][v]);
    }
  }
}

template <class T, int kRows>
[[gnu::noinline]] void add_values(const void* const* values, int64_t count, int64_t width,
                                  const float* weights, float* sums, int64_t stride) {
  int64_t at = 0;
  for (; at + 4 * kLanes <= width; at += 4 * kLanes) {
    add_columns<T, kRows, 4>(values, count, Whole{at}, weights, sums, stride);
  }
  for_each_vector(at, width, [&](auto place) {
    add_columns<T, kRows, 1>(values, count, place, weights, sums, stride);
  });
}

}  // namespace

void stream_scores(const KeyRows& array, Span keys, const Scalars& queries, int64_t rows,
                   float* scores, bool add) {
  const Addresses addresses(array, keys);
  with_operand_type(array.type(), [&]<class T>(T) {
    for (int64_t key = 0; key < keys.size(); key += kBatch) {
      for_each_group(0, rows, [&]<int kRows>(int64_t row) {
        multiply_keys<T, kRows>(addresses.from(key), lesser(kBatch, keys.size() - key),
                                array.width(), queries.data + row * queries.row_stride,
                                queries.row_stride, scores + row * kScoreStride + key, add);
      });
    }
  });
}

void stream_values(const KeyRows& array, Span keys, const float* weights, int64_t rows, float* sums,
                   int64_t stride) {
  const Addresses addresses(array, keys);
  with_operand_type(array.type(), [&]<class T>(T) {
    for (int64_t key = 0; key < keys.size(); key += kBatch) {
      for_each_group(0, rows, [&]<int kRows>(int64_t row) {
        add_values<T, kRows>(addresses.from(key), lesser(kBatch, keys.size() - key), array.width(),
                             weights + row * kScoreStride + key, sums + row * stride, stride);
      });
    }
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
