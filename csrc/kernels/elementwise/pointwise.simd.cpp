#include "kernels/elementwise/pointwise.h"

#include "kernels/simd/flat.h"
#include "kernels/simd/math.h"
#include "kernels/simd/philox.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

template <class T, class Op>
void combine(const Arithmetic& work, const Cores& cores, Op op) {
  auto* out = static_cast<T*>(work.out);
  const auto* left = static_cast<const T*>(work.left);
  const auto* right = static_cast<const T*>(work.right);
  const Vec scalar = splat(work.scalar);
  for_each_vector(cores, work.count, [=](auto at) {
    at.put(out, op(at.get(left), right == nullptr ? scalar : at.get(right)));
  });
}

template <class T, class Op>
void apply(const Function& work, const Cores& cores, Op op) {
  auto* out = static_cast<T*>(work.out);
  const auto* in = static_cast<const T*>(work.in);
  for_each_vector(cores, work.count, [=](auto at) { at.put(out, op(at.get(in))); });
}

// Near zero, where the quotient would cancel, it is Taylor's series.
SOFTNPU_INLINE Vec tanh(Vec x) {
  const Vec size = abs(x);
  const Vec e = exp_of_negative(-2 * size);
  const Vec square = x * x;
  const Vec series =
      polynomial(square, -1382.0F / 155925, 62.0F / 2835, -17.0F / 315, 2.0F / 15, -1.0F / 3);
  const Vec result = size < 0.35F ? fma(size * square, series, size) : (1 - e) / (1 + e);
  return bits_as<Vec>(bits_as<Bits>(result) | (bits_as<Bits>(x) & 0x80000000));
}

// Element 16 * w + c of each 64 takes word w of the block's counter c, whatever the vector width.
constexpr int64_t kCounters = 16;
constexpr int64_t kBlock = 4 * kCounters;

void draw_block(const MaskSource& source, uint32_t threshold, int64_t block, uint8_t* kept) {
  for (int64_t counter = 0; counter < kCounters; counter += kLanes) {
    Bits words[4];
    philox(source.seed, source.offset, block * kCounters + counter, words);
    for (int64_t word = 0; word < 4; ++word) {
      const Shorts flags = narrow(bits_as<Bits>(words[word] >= threshold) & 1);
      store_raw(kept + word * kCounters + counter, __builtin_convertvector(flags, Bytes));
    }
  }
}

void draw(const MaskSource& source, uint8_t* kept, int64_t begin, int64_t end) {
  const auto threshold = static_cast<uint32_t>(source.dropped * 0x1p32);
  for (; begin + kBlock <= end; begin += kBlock) {
    draw_block(source, threshold, begin / kBlock, kept + begin);
  }
  if (begin < end) {
    uint8_t last[kBlock];
    draw_block(source, threshold, begin / kBlock, last);
    std::memcpy(kept + begin, last, end - begin);
  }
}

}  // namespace

void compute_flat(const Arithmetic& work, const Cores& cores) {
  with_floating_type(work.type, [&]<class T>(T) {
    if (work.op == Binary::kAdd) {
      combine<T>(work, cores,
                 [alpha = splat(work.alpha)](Vec a, Vec b) { return fma(alpha, b, a); });
    } else if (work.op == Binary::kMultiply) {
      combine<T>(work, cores, [](Vec a, Vec b) { return a * b; });
    } else {
      combine<T>(work, cores, [](Vec a, Vec b) { return a / b; });
    }
  });
}

void apply_flat(const Function& work, const Cores& cores) {
  with_floating_type(work.type, [&]<class T>(T) {
    if (work.op == Unary::kSquare) {
      apply<T>(work, cores, [](Vec x) { return x * x; });
    } else if (work.op == Unary::kCube) {
      apply<T>(work, cores, [](Vec x) { return x * x * x; });
    } else {
      apply<T>(work, cores, [](Vec x) { return tanh(x); });
    }
  });
}

void cast_flat(const Conversion& work, const Cores& cores) {
  with_floating_type(work.to_type, [&]<class To>(To) {
    with_floating_type(work.from_type, [&]<class From>(From) {
      for_each_run(cores, work.count, 64, 1, [&](int64_t begin, int64_t end) {
        convert(static_cast<To*>(work.to) + begin, static_cast<const From*>(work.from) + begin,
                end - begin);
      });
    });
  });
}

void mask_flat(const Masking& work, const MaskSource* source, const Cores& cores) {
  with_floating_type(work.type, [&]<class T>(T) {
    for_each_run(cores, work.count, kBlock, 1, [&](int64_t begin, int64_t end) {
      auto* out = static_cast<T*>(work.out);
      const auto* in = static_cast<const T*>(work.in);
      const auto* kept = reinterpret_cast<const int8_t*>(work.kept);
      const Vec scale = splat(work.scale);
      if (source != nullptr) {
        draw(*source, work.kept, begin, end);
      }
      for_each_vector(begin, end,
                      [&](auto at) { at.put(out, at.get(in) * keep(scale, at.get(kept) != 0)); });
    });
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
