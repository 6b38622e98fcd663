#include "kernels/gemm/gemm.h"

#include <algorithm>
#include <string>

#include "kernels/scratch.h"
#include "matchers.h"
#include "test_cores.h"
#include "test_numbers.h"

namespace softnpu::test {
namespace {

using kernels::Gemm;
using kernels::Matrix;

enum Lie { kRowMajor, kColumnMajor, kScattered, kTiled, kTiledTransposed, kByImage, kRepeatedRow };

// A batch of matrices with NaN in every gap, and its values as dense doubles.
struct Operand {
  Operand(Element type, int64_t batch, int64_t rows, int64_t columns, int64_t lie, Random& random)
      : numbers(type, 0) {
    const bool turned = lie == kColumnMajor || lie == kTiledTransposed;
    const int64_t lines = turned ? columns : rows;
    const int64_t length = turned ? rows : columns;
    int64_t tile = 0;
    if (lie == kTiled || lie == kTiledTransposed) {
      tile = type == Element::kInt8 ? 32 : 16;
    } else if (lie == kByImage) {
      tile = type == Element::kInt8 ? 64 : random.between(2, 50);
    }
    const int64_t step = lie == kScattered ? 3 : 1;
    int64_t stride = tile != 0 ? tile : length * step + random.between(0, 2);
    stride = lie == kRepeatedRow ? 0 : stride;
    const int64_t tile_stride = (lines + 15) / 16 * 16 * tile;
    const int64_t size = tile != 0 ? (length + tile - 1) / tile * tile_stride
                                   : (lines - 1) * stride + (length - 1) * step + 1;
    numbers = Numbers(type, batch * size);
    matrix = {numbers.data(), type, {stride}, {step, tile, tile_stride}, size};
    matrix = turned ? matrix.transposed() : matrix;
    for (int64_t i = 0; i < batch * rows * columns; ++i) {
      const int64_t row = i / columns % rows;
      const int64_t line = turned ? i % columns : row;
      const int64_t at = turned ? row : i % columns;
      places.push_back(i / (rows * columns) * size + line * stride +
                       (tile != 0 ? at / tile * tile_stride + at % tile : at * step));
      numbers.draw(places.back(), random);
    }
    for (const int64_t place : places) {
      values.push_back(numbers[place]);
    }
  }

  Numbers numbers;
  Matrix matrix;
  std::vector<int64_t> places;
  std::vector<double> values;
};

void check_product(Gemm p, Element type, Random& random) {
  const bool integer = type == Element::kInt8;
  Element out_type = random.one_in(4) ? Element::kFloat32 : type;
  out_type = integer ? Element::kInt32 : out_type;
  const Operand left(type, p.batch, p.rows, p.depth, random.between(0, kRepeatedRow), random);
  const Operand right(type, p.batch, p.depth, p.columns, random.between(0, kRepeatedRow), random);
  const int64_t out_lie =
      random.one_in(2) ? int64_t{kRowMajor} : random.between(0, integer ? kScattered : kByImage);
  Operand out(out_type, p.batch, p.rows, p.columns, out_lie, random);
  const Operand bias(out_type, p.batch, p.rows, p.columns,
                     random.one_in(2) ? int64_t{kRepeatedRow} : random.between(0, kScattered),
                     random);
  const Operand* addend = nullptr;
  if (!integer && random.one_in(2)) {
    addend = out_lie <= kScattered && random.one_in(2) ? &out : &bias;
    p.addend = addend->matrix;
    p.alpha = random.one_in(2) ? 1 : -0.75;
    p.beta = random.one_in(2) ? 1 : 2.5;
  }
  p.left = left.matrix;
  p.right = right.matrix;
  p.out = out.matrix;

  std::vector<double> expected(out.values.size());
  for (int64_t line = 0; line < p.batch * p.rows; ++line) {
    for (int64_t k = 0; k < p.depth; ++k) {
      const double factor = p.alpha * left.values[line * p.depth + k];
      const double* from = &right.values[(line / p.rows * p.depth + k) * p.columns];
      for (int64_t column = 0; column < p.columns; ++column) {
        expected[line * p.columns + column] += factor * from[column];
      }
    }
  }
  const Numbers before = out.numbers;
  const auto compute = [&](const kernels::Cores& cores) {
    out.numbers = before;
    multiply(p, cores);
    return out.numbers;
  };
  const double noise = integer ? 0 : 4e-6 * std::sqrt(p.depth + 4);
  for (const kernels::Cores& cores : all_cores()) {
    INFO(p.rows, " by ", p.depth, " by ", p.columns, " on ", cores.isa->name);
    const Numbers got = compute(cores);
    std::vector<bool> written(got.size());
    for (size_t i = 0; i < expected.size(); ++i) {
      const double want = expected[i] + (addend == nullptr ? 0 : p.beta * addend->values[i]);
      REQUIRE(got[out.places[i]] == Near{want, rounding_of(out_type), noise});
      written[out.places[i]] = true;
    }
    for (int64_t i = 0; i < got.size(); ++i) {
      REQUIRE((written[i] || (integer ? got[i] == -1 : std::isnan(got[i]))));
    }
    if (cores.threads > 1) {
      REQUIRE(compute(cores) == got);
    }
  }
}

void check_products(uint64_t seed, int count, int64_t batch, int64_t rows, int64_t columns,
                    int64_t depth) {
  Random random(seed);
  for (int i = 0; i < count; ++i) {
    check_product({random.between(1, batch), random.between(1, rows), random.between(1, columns),
                   random.between(1, depth)},
                  i % 4 == 3 ? Element::kInt8 : kFloating[i % 4], random);
  }
}

TEST_CASE("gemm small shapes match float64") { check_products(1, 1200, 3, 20, 40, 40); }

TEST_CASE("gemm few rows match float64") {
  check_products(2, 160, 2, 13, 200, 300);
  check_products(3, 40, 1, 4, 9000, 40);
}

TEST_CASE("gemm few columns match float64") { check_products(4, 100, 2, 200, 13, 300); }

TEST_CASE("gemm long sums match float64") { check_products(5, 80, 1, 16, 24, 7000); }

TEST_CASE("gemm many blocks match float64") {
  check_products(6, 16, 2, 110, 600, 600);
  Random random(7);
  check_product({1, 1600, 20, 300}, Element::kFloat16, random);
}

TEST_CASE("gemm int8 is exact at its extremes") {
  constexpr int64_t kDepth = 5001;
  std::vector<int8_t> values(kDepth, -128);
  values[17] = 127;
  for (const kernels::Cores& cores : all_cores()) {
    int32_t out = 0;
    const Matrix row{values.data(), Element::kInt8, {kDepth}, {1}};
    multiply({1, 1, 1, kDepth, row, row.transposed(), {&out, Element::kInt32, {1}, {1}}}, cores);
    REQUIRE(out == (kDepth - 1) * 128 * 128 + int64_t{127} * 127);
  }
}

// Multiplies by one, which leaves only the conversions.
Numbers converted(Numbers from, Element from_type, Element to_type, const kernels::Cores& cores) {
  Numbers to(to_type, from.size());
  float one = 1;
  multiply({1,
            1,
            from.size(),
            1,
            {&one},
            {from.data(), from_type, {}, {1}},
            {to.data(), to_type, {}, {1}}},
           cores);
  return to;
}

TEST_CASE("gemm converts every half value and rounds ties to even") {
  constexpr int64_t kCount = 1 << 16;
  for (const Element type : {Element::kFloat16, Element::kBFloat16}) {
    Numbers all(type, kCount);
    for (int64_t i = 0; i < kCount; ++i) {
      all.set_bits(i, i);
    }
    // Just under, on and just over the middle between neighbours, up to infinity.
    Numbers middles(Element::kFloat32, 3 * kCount / 2);
    int64_t finite = 0;
    for (; std::isfinite(all[finite]); ++finite) {
      const double gap = finite == 0 || std::isfinite(all[finite + 1])
                             ? all[finite + 1] - all[finite]
                             : all[finite] - all[finite - 1];
      const auto middle = std::bit_cast<uint32_t>(static_cast<float>(all[finite] + gap / 2));
      for (int side = 0; side < 3; ++side) {
        middles.set_bits(3 * finite + side, middle + side - 1);
      }
    }
    for (const kernels::Cores& cores : all_cores()) {
      const Numbers wide = converted(all, type, Element::kFloat32, cores);
      const Numbers back = converted(wide, Element::kFloat32, type, cores);
      for (int64_t i = 0; i < kCount; ++i) {
        REQUIRE((std::isnan(all[i]) ? std::isnan(wide[i]) && std::isnan(back[i])
                                    : wide[i] == all[i] && back[i] == all[i]));
      }
      const Numbers rounded = converted(middles, Element::kFloat32, type, cores);
      for (int64_t i = 0; i < finite; ++i) {
        REQUIRE(rounded[3 * i] == all[i]);
        REQUIRE(rounded[3 * i + 1] == all[i + i % 2]);
        REQUIRE(rounded[3 * i + 2] == all[i + 1]);
      }
    }
  }
}

TEST_CASE("scratch is reused nests and overflows to the heap") {
  using kernels::Scratch;
  const void* first = Scratch(100).as<void>();
  const Scratch outer(100);
  REQUIRE(outer.as<void>() == first);
  const Scratch inner(1);
  REQUIRE(inner.as<char>() >= outer.as<char>() + 100);
  REQUIRE(reinterpret_cast<uintptr_t>(inner.as<void>()) % 64 == 0);
  const Scratch huge(Scratch::kBytesPerThread + 1);
  huge.as<char>()[Scratch::kBytesPerThread] = 1;
  std::jthread([&] { first = Scratch(100).as<void>(); }).join();
  REQUIRE(first != outer.as<void>());
}

}  // namespace
}  // namespace softnpu::test
