#include <algorithm>

#include "kernels/elementwise/token_rows.h"
#include "kernels/gemm/grouped.h"
#include "matchers.h"
#include "test_cores.h"
#include "test_numbers.h"

namespace softnpu::test {
namespace {

// Enough to be threaded, and with a tail in every instruction set.
constexpr int64_t kRows = 331;
constexpr int64_t kColumns = 103;

Near converted(double want, Element type) {
  if (type == Element::kInt8) {
    return {std::clamp(want, -128., 127.), 0, 0.5001};
  }
  return {want, rounding_of(type), 1e-4};
}

TEST_CASE("token rows rescale to every type") {
  Random random(1);
  std::vector<int32_t> sums(kRows * kColumns);
  std::ranges::generate(sums, [&] { return random.between(-99, 99); });
  Numbers scale = drawn(Element::kFloat32, kColumns, random);
  Numbers bias = drawn(Element::kFloat32, kColumns, random);
  Numbers row_scale = drawn(Element::kFloat32, kRows, random);
  const auto floats = [](Numbers& numbers) { return static_cast<float*>(numbers.data()); };
  for (const Element type : {kFloating[0], kFloating[1], kFloating[2], Element::kInt8}) {
    for (const kernels::Cores& cores : all_cores()) {
      Numbers out(type, kRows * kColumns);
      kernels::rescale(kRows,
                       {kColumns,
                        {sums.data(), Element::kInt32},
                        sums.data(),
                        floats(scale),
                        floats(bias),
                        floats(row_scale),
                        {out.data(), type}},
                       cores);
      for (int64_t i = 0; i < out.size(); ++i) {
        const int64_t column = i % kColumns;
        const double scaled = (sums[i] + sums[column]) * scale[column] * row_scale[i / kColumns];
        REQUIRE(out[i] == converted(scaled + bias[column], type));
      }
    }
  }
}

TEST_CASE("token rows quantize by their largest magnitude") {
  Random random(2);
  for (const Element type : kFloating) {
    Numbers values = drawn(type, kRows * kColumns, random);
    for (const kernels::Cores& cores : all_cores()) {
      std::vector<int8_t> codes(values.size());
      std::vector<float> scales(kRows);
      kernels::quantize(kRows, {kColumns, {values.data(), type}, 127, codes.data(), scales.data()},
                        cores);
      std::vector<int> peaks(kRows);
      for (int64_t i = 0; i < values.size(); ++i) {
        REQUIRE(codes[i] == converted(values[i] / scales[i / kColumns], Element::kInt8));
        REQUIRE(std::abs(values[i] / scales[i / kColumns]) < 127.001);
        peaks[i / kColumns] = std::max(peaks[i / kColumns], std::abs(codes[i]));
      }
      REQUIRE(std::ranges::count(peaks, 127) == kRows);
    }
  }
}

TEST_CASE("token rows mix any number of sources") {
  Random random(3);
  std::vector<int64_t> starts{0};
  std::vector<kernels::RowMixture::Term> terms;
  for (int64_t row = 0; row < kRows; ++row) {
    for (int64_t k = 0; k < row % 4; ++k) {
      terms.push_back({random.between(0, 8), static_cast<float>(random.between(-9, 9)) / 4});
    }
    starts.push_back(std::ssize(terms));
  }
  for (const Element type : kFloating) {
    Numbers source = drawn(type, 9 * kColumns, random);
    for (const kernels::Cores& cores : all_cores()) {
      Numbers out(type, kRows * kColumns);
      kernels::mix(
          kRows, {kColumns, {source.data(), type}, starts.data(), terms.data(), {out.data(), type}},
          cores);
      for (int64_t i = 0; i < out.size(); ++i) {
        double want = 0;
        for (int64_t t = starts[i / kColumns]; t < starts[i / kColumns + 1]; ++t) {
          want += terms[t].weight * source[terms[t].row * kColumns + i % kColumns];
        }
        REQUIRE(out[i] == converted(want, type));
      }
    }
  }
}

TEST_CASE("token rows unpack signed nibbles lowest first") {
  constexpr int64_t kWords = 40'001;
  Random random(4);
  Numbers words = drawn(Element::kInt32, kWords, random);
  for (const kernels::Cores& cores : all_cores()) {
    std::vector<int8_t> codes(8 * kWords);
    kernels::unpack_int4(kWords, static_cast<int32_t*>(words.data()), codes.data(), cores);
    for (int64_t i = 0; i < 8 * kWords; ++i) {
      const int64_t nibble = static_cast<int64_t>(words[i / 8]) >> i % 8 * 4 & 15;
      REQUIRE(codes[i] == (nibble < 8 ? nibble : nibble - 16));
    }
  }
}

TEST_CASE("grouped gemm computes each product once") {
  constexpr int64_t kDepth = 70;
  Random random(5);
  Numbers left = drawn(Element::kInt8, kRows * kDepth, random);
  Numbers right = drawn(Element::kInt8, kRows * kDepth * kColumns, random);
  for (const kernels::Cores& cores : all_cores()) {
    Numbers out(Element::kInt32, kRows * kColumns);
    const kernels::Matrix lefts{left.data(), Element::kInt8, {kDepth}, {1}, kDepth};
    const kernels::Matrix rights{right.data(), Element::kInt8, {kColumns}, {1}, kDepth * kColumns};
    const kernels::Matrix outs{out.data(), Element::kInt32, {kColumns}, {1}, kColumns};
    std::vector<kernels::Gemm> products;
    std::vector<int64_t> owners;
    while (std::ssize(owners) < kRows) {
      const int64_t first = std::ssize(owners);
      const int64_t rows = std::min(first == 0 ? 150 : random.between(1, 14), kRows - first);
      products.push_back(
          {1, rows, kColumns, kDepth, lefts.item(first), rights.item(first), outs.item(first)});
      owners.insert(owners.end(), rows, first);
    }
    kernels::multiply_each(products, cores);
    for (int64_t i = 0; i < out.size(); ++i) {
      double want = 0;
      for (int64_t k = 0; k < kDepth; ++k) {
        want += left[i / kColumns * kDepth + k] *
                right[(owners[i / kColumns] * kDepth + k) * kColumns + i % kColumns];
      }
      REQUIRE(out[i] == want);
    }
  }
}

}  // namespace
}  // namespace softnpu::test
