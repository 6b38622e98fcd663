#include "kernels/elementwise/token_rows.h"

#include "kernels/scratch.h"
#include "kernels/simd/vec.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// Calls body(first, count) for each vector of a row.
template <class Body>
SOFTNPU_INLINE void for_each_vector(int64_t columns, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= columns; i += kLanes) {
    body(i, kLanes);
  }
  if (i < columns) {
    body(i, columns - i);
  }
}

template <class T>
SOFTNPU_INLINE Vec read(const T* from, int64_t count) {
  return count == kLanes ? load(from) : load_first(from, count);
}

SOFTNPU_INLINE Bits read_bits(const int32_t* from, int64_t count) {
  int32_t lanes[kLanes] = {};
  copy_few(lanes, from, count);
  return load_raw<Bits>(lanes);
}

template <class T>
SOFTNPU_INLINE void write(T* to, Vec value, int64_t count) {
  count == kLanes ? store(to, value) : store_first(to, value, count);
}

// NaN becomes 0.
SOFTNPU_INLINE void write(int8_t* to, Vec value, int64_t count) {
  value = value >= 127 ? splat(127) : value <= -128 ? splat(-128) : keep(value, value < 127);
  // The addition rounds to even, and leaves the integer at the bottom of the mantissa.
  const Shorts codes = narrow(bits_as<Bits>(value + 0x1.8p23F) & 0xff);
  int8_t lanes[kLanes];
  store_raw(lanes, __builtin_convertvector(codes, Bytes));
  copy_few(to, lanes, count);
}

}  // namespace

void rescale_row(const Rescaling& original, int64_t row) {
  const Rescaling work = original;  // which no store below can alias
  const int64_t start = row * work.columns;
  const float factor = work.row_scale == nullptr ? 1 : work.row_scale[row];
  with_operand_type(work.out.type, [&]<class T>(T) {
    for_each_vector(work.columns, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
      Vec value;
      if (work.sums.type == Element::kInt32) {
        Bits sums = read_bits(static_cast<const int32_t*>(work.sums.data) + start + i, count);
        sums += work.sum_bias == nullptr ? Bits{} : read_bits(work.sum_bias + i, count);
        value = __builtin_convertvector(bits_as<Ints>(sums), Vec);
      } else {
        value = read(static_cast<const float*>(work.sums.data) + start + i, count);
      }
      if (work.scale != nullptr) {
        value *= read(work.scale + i, count);
      }
      value *= factor;
      if (work.bias != nullptr) {
        value += read(work.bias + i, count);
      }
      write(static_cast<T*>(work.out.data) + start + i, value, count);
    });
  });
}

void quantize_row(const RowQuantization& work, int64_t row) {
  with_floating_type(work.values.type, [&]<class T>(T) {
    const T* values = static_cast<const T*>(work.values.data) + row * work.columns;
    int8_t* out = work.out + row * work.columns;
    // As integers, magnitudes keep their order and NaN is the largest.
    Ints peaks{};
    for_each_vector(work.columns, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
      const Ints magnitudes = bits_as<Ints>(read(values + i, count)) & 0x7fffffff;
      peaks = magnitudes > peaks ? magnitudes : peaks;
    });
    int64_t peak = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      peak = greater(peak, peaks[lane]);
    }
    const float scale = bits_as<float>(static_cast<int32_t>(peak)) / work.largest;
    work.scales[row] = scale;
    for_each_vector(work.columns, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
      write(out + i, read(values + i, count) / scale, count);
    });
  });
}

void mix_row(const RowMixture& work, int64_t row) {
  const int64_t columns = work.columns;
  const auto scratch = Scratch::of_floats(round_up(columns, kLanes));
  float* sums = scratch.floats();
  std::memset(sums, 0, sizeof(float) * round_up(columns, kLanes));
  with_floating_type(work.source.type, [&]<class T>(T) {
    for (int64_t slot = work.starts[row]; slot < work.starts[row + 1]; ++slot) {
      const T* source = static_cast<const T*>(work.source.data) + work.terms[slot].row * columns;
      const Vec weight = splat(work.terms[slot].weight);
      for_each_vector(columns, [&](int64_t i, int64_t count) __attribute__((always_inline)) {
        store(sums + i, fma(weight, read(source + i, count), load(sums + i)));
      });
    }
  });
  with_floating_type(work.out.type, [&]<class T>(T) {
    convert(static_cast<T*>(work.out.data) + row * columns, sums, columns);
  });
}

void unpack_words(int64_t count, const int32_t* words, int8_t* codes) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(words);
  for (int64_t i = 0; i < 4 * count; ++i) {
    const auto pair = static_cast<uint16_t>((bytes[i] | bytes[i] << 4) & 0x0f0f);
    // Copies each sign bit into the top half of its byte.
    store_raw(codes + 2 * i, static_cast<uint16_t>(pair | (pair & 0x0808) * 0x1e));
  }
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
