#include "kernels/conv/pooling.h"

#include "kernels/scratch.h"
#include "kernels/simd/flat.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

constexpr float kLowest = -__builtin_inff();

// `rows` holds each padded row of the input in floats, `pitch` apart, in a ring of y.taps.
template <class T>
void pool_row(const MaxPooling& work, const float* rows, int64_t pitch, int64_t top, int64_t bottom,
              T* out, int64_t* indices) {
  const Window x = work.x;
  for (int64_t column = 0; column < x.out; column += kLanes) {
    const Ints left =
        (lane_numbers() + static_cast<int32_t>(column)) * static_cast<int32_t>(x.stride) -
        static_cast<int32_t>(x.padding);
    Vec best = splat(kLowest);
    Ints where = (left > 0 ? left : 0) + static_cast<int32_t>(top * x.in);
    for (int64_t row = top; row < bottom; ++row) {
      const float* line = rows + row % work.y.taps * pitch + column * x.stride;
      for (int64_t tap = 0; tap < x.taps; ++tap) {
        Vec value = load(line + tap);
        if (x.stride == 2) {
          value = shuffle<picks::every_other<0>>(value, load(line + tap + kLanes));
        }
        const Ints wins = (value > best) | (value != value);  // NOLINT(misc-redundant-expression)
        best = wins ? value : best;
        where = wins ? left + static_cast<int32_t>(row * x.in + tap) : where;
      }
    }
    const int64_t count = lesser(kLanes, x.out - column);
    using Longs = int64_t __attribute__((vector_size(8 * kLanes)));
    const auto wide = __builtin_convertvector(where, Longs);
    store_first(out + column, best, count);
    copy_few(indices + column, reinterpret_cast<const int64_t*>(&wide), count);
  }
}

template <class T>
void pool_some(const MaxPooling& work, int64_t first, int64_t last) {
  const Window& y = work.y;
  const Window& x = work.x;
  const int64_t pitch =
      greater(x.padding + x.in, round_up(x.out, kLanes) * x.stride + x.taps) + kLanes;
  const auto ring = Scratch::of_floats(y.taps * pitch);
  for (int64_t i = 0; i < y.taps * pitch; ++i) {
    ring.floats()[i] = kLowest;
  }
  for (int64_t plane = first; plane < last; ++plane) {
    const T* in = static_cast<const T*>(work.in) + plane * y.in * x.in;
    int64_t loaded = 0;
    for (int64_t row = 0; row < y.out; ++row) {
      const int64_t top = greater(0, row * y.stride - y.padding);
      const int64_t bottom = lesser(y.in, row * y.stride - y.padding + y.taps);
      for (loaded = greater(loaded, top); loaded < bottom; ++loaded) {
        convert(ring.floats() + loaded % y.taps * pitch + x.padding, in + loaded * x.in, x.in);
      }
      const int64_t at = (plane * y.out + row) * x.out;
      pool_row(work, ring.floats(), pitch, top, bottom, static_cast<T*>(work.out) + at,
               work.indices + at);
    }
  }
}

}  // namespace

void pool_planes(const MaxPooling& work, const Cores& cores) {
  with_floating_type(work.type, [&]<class T>(T) {
    for_each_run(cores, work.planes, 1, work.y.in * work.x.in,
                 [&](int64_t first, int64_t last) { pool_some<T>(work, first, last); });
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
