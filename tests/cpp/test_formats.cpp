#include "matchers.h"
#include "naive_layout.h"

namespace softnpu::test {
namespace {

using enum layout::Format;

Sizes stored(layout::Format format, const Sizes& sizes, int64_t item_size = 2, int64_t c0 = 0) {
  return layout::storage_sizes({format, sizes, item_size, c0});
}

layout::Format fitted(layout::Format format, const Sizes& sizes) {
  return layout::fit(format, sizes);
}

}  // namespace

TEST_CASE("formats have the cards storage sizes") {
  REQUIRE(stored(kNC1HWC0, {2, 2, 4, 4}) == Sizes{2, 1, 4, 4, 16});
  REQUIRE(stored(kFractalZ, {2, 2, 4, 4}) == Sizes{16, 1, 16, 16});
  REQUIRE(stored(kFractalNZ, {2, 2, 4, 4}) == Sizes{2, 2, 1, 1, 16, 16});
  REQUIRE(stored(kNDHWC, {2, 3, 4, 5, 6}) == Sizes{2, 4, 5, 6, 3});
  REQUIRE(stored(kNDC1HWC0, {2, 2, 2, 2, 4}) == Sizes{2, 2, 1, 2, 4, 16});
  REQUIRE(stored(kFractalZ3D, {2, 2, 2, 2, 4}) == Sizes{16, 1, 16, 16});
  REQUIRE(stored(kNHWC, {2, 3}) == Sizes{2, 3});
}

TEST_CASE("formats read low ranks from the second axis") {
  REQUIRE(stored(kNC1HWC0, {}) == Sizes{1, 1, 1, 1, 16});
  REQUIRE(stored(kNC1HWC0, {10, 4}) == Sizes{1, 1, 4, 1, 16});
  REQUIRE(stored(kFractalZ, {2, 2, 4}) == Sizes{8, 1, 16, 16});
  REQUIRE(stored(kFractalNZC0_4, {17}) == Sizes{1, 2, 16, 4});
}

TEST_CASE("formats choose their tile width") {
  REQUIRE(stored(kFractalNZ, {15, 33}, 1) == Sizes{2, 1, 16, 32});
  REQUIRE(stored(kFractalNZ, {15, 33}, 4) == Sizes{3, 1, 16, 16});
  REQUIRE(stored(kFractalNZ, {15, 33}, 4, 8) == Sizes{5, 1, 16, 8});
  REQUIRE(stored(kFractalNZC0_16, {15, 33}, 1) == Sizes{3, 1, 16, 16});
  REQUIRE(stored(kNC1HWC0, {1, 33, 1, 1}, 1) == Sizes{1, 3, 1, 1, 16});
}

TEST_CASE("formats hold zero dimensions") {
  REQUIRE(stored(kFractalNZ, {0, 33}) == Sizes{3, 0, 16, 16});
  REQUIRE(stored(kFractalZ, {2, 0, 3, 3}) == Sizes{0, 1, 16, 16});
  REQUIRE(numel(stored(kFractalNZ, {0, INT64_MAX, INT64_MAX})) == 0);
}

TEST_CASE("formats name what they cannot hold") {
  REQUIRE_THROWS_WITH(layout::format_from_id(12), doctest::Contains("unknown format type: 12"));
  REQUIRE_THROWS_WITH(layout::format_from_id(256 + 29),
                      doctest::Contains("unknown format type: 285"));
  REQUIRE_THROWS_WITH(stored(kNDHWC, {2, 3}),
                      doctest::Contains("dim ([2, 3]) cannot convert to NDHWC"));
  REQUIRE_THROWS_WITH(stored(kFractalZ3D, {2}),
                      doctest::Contains("dim ([2]) cannot convert to FZ_3D"));
  REQUIRE_THROWS_WITH(stored(kNDC1HWC0, {1, 1, 1, 1, 1, 1}),
                      doctest::Contains("cannot convert to NDC1HWC0"));
  REQUIRE_THROWS_WITH(stored(kNC1HWC0, {1, 1, 1, 1, 1}),
                      doctest::Contains("at most 4 dimensions, got 5"));
  REQUIRE_THROWS_WITH(stored(kFractalNZ, {2, -1}), doctest::Contains("negative sizes [2, -1]"));
  REQUIRE_THROWS_WITH(stored(kFractalNZ, {1, INT64_MAX}, 1),
                      doctest::Contains("overflowed with sizes=[1, 9223372036854775807]"));
  REQUIRE_THROWS_WITH(stored(kND, {INT64_MAX}), doctest::Contains("overflowed"));
}

TEST_CASE("formats fit the rank") {
  REQUIRE(fitted(kFractalNZ, {7}) == kND);
  REQUIRE(fitted(kND, {1, 2, 3, 4}) == kNCHW);
  REQUIRE(fitted(kNCDHW, {1, 2, 3, 4}) == kNCHW);
  REQUIRE(fitted(kNCDHW, {1, 2, 3, 4, 5}) == kNCDHW);
  REQUIRE(fitted(kNCHW, {1, 2, 3, 4, 5}) == kND);
  REQUIRE(fitted(kND, {1, 2, 3, 4, 5}) == kND);
  REQUIRE(fitted(kNC1HWC0, {}) == kND);
  REQUIRE(fitted(kNC1HWC0, {1}) == kNC1HWC0);
  REQUIRE(fitted(kFractalNZC0_16, {1}) == kND);
  REQUIRE(fitted(kFractalNZC0_16, {2}) == kFractalNZC0_16);
}

}  // namespace softnpu::test
