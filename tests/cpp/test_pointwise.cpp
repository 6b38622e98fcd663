#include <algorithm>
#include <array>

#include "kernels/elementwise/pointwise.h"
#include "matchers.h"
#include "test_cores.h"
#include "test_numbers.h"

namespace softnpu::test {
namespace {

using kernels::Binary;

Near rounded(double exact, Element type) { return {exact, rounding_of(type) + 0x1p-23, 0x1p-24}; }

std::array<uint32_t, 4> philox(std::array<uint32_t, 4> x, uint32_t key0, uint32_t key1) {
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    const uint64_t a = uint64_t{x[0]} * 0xD2511F53;
    const uint64_t b = uint64_t{x[2]} * 0xCD9E8D57;
    x = {static_cast<uint32_t>(b >> 32) ^ x[1] ^ key0, static_cast<uint32_t>(b),
         static_cast<uint32_t>(a >> 32) ^ x[3] ^ key1, static_cast<uint32_t>(a)};
  }
  return x;
}

constexpr int64_t kCounts[] = {0, 1, 15, 64, 203, 50001};

}  // namespace

TEST_CASE("pointwise arithmetic rounds once") {
  Random random(1);
  for (const Element type : kFloating) {
    for (const int64_t count : kCounts) {
      Numbers left = drawn(type, count, random);
      Numbers right = drawn(type, count, random);
      for (const kernels::Cores& cores : all_cores()) {
        Numbers sum(type, count);
        Numbers product(type, count);
        Numbers quotient(type, count);
        kernels::compute({Binary::kAdd, type, count, sum.data(), left.data(), right.data(), 0, -2},
                         cores);
        kernels::compute({Binary::kMultiply, type, count, product.data(), left.data(), nullptr, 3},
                         cores);
        kernels::compute({Binary::kDivide, type, count, quotient.data(), left.data(), right.data()},
                         cores);
        for (int64_t i = 0; i < count; ++i) {
          REQUIRE(sum[i] == rounded(left[i] - 2 * right[i], type));
          REQUIRE(product[i] == rounded(left[i] * 3, type));
          REQUIRE(quotient[i] == rounded(left[i] / right[i], type));
        }
      }
    }
  }
}

TEST_CASE("pointwise casts round to nearest") {
  Random random(2);
  for (const Element from_type : kFloating) {
    Numbers from = drawn(from_type, 50001, random);
    for (const Element to_type : kFloating) {
      for (const kernels::Cores& cores : all_cores()) {
        Numbers to(to_type, from.size());
        kernels::cast({from.size(), to_type, to.data(), from_type, from.data()}, cores);
        for (int64_t i = 0; i < from.size(); ++i) {
          REQUIRE(to[i] == rounded(from[i], to_type));
        }
      }
    }
  }
}

TEST_CASE("pointwise masks follow philox") {
  // The known answer that Philox's authors publish for a zero counter and key.
  REQUIRE(philox({}, 0, 0) ==
          std::array<uint32_t, 4>{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8});
  Random random(3);
  const kernels::MaskSource source{0x500000007, 12, 0.25};
  for (const int64_t count : kCounts) {
    Numbers in = drawn(Element::kFloat16, count, random);
    for (const kernels::Cores& cores : all_cores()) {
      Numbers out(Element::kFloat16, count);
      std::vector<uint8_t> kept(count, 9);
      kernels::mask({Element::kFloat16, count, out.data(), in.data(), kept.data(), 2}, &source,
                    cores);
      for (int64_t i = 0; i < count; ++i) {
        const auto counter = static_cast<uint32_t>(i / 64 * 16 + i % 16);
        const bool keeps = philox({counter, 0, 12, 0}, 7, 5).at(i % 64 / 16) >= 1U << 30;
        REQUIRE(kept[i] == (keeps ? 1 : 0));
        REQUIRE(out[i] == (keeps ? 2 * in[i] : 0));
      }
    }
  }
}

}  // namespace softnpu::test
