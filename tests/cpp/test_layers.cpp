#include "kernels/elementwise/layers.h"
#include "matchers.h"
#include "test_cores.h"
#include "test_numbers.h"

namespace softnpu::test {
namespace {

struct Extent {
  int64_t rows;
  int64_t width;
};

// The last is large enough for several threads.
constexpr Extent kExtents[] = {{1, 2}, {6, 38}, {48, 1102}};

template <class Body>
void for_each_case(const Body& body) {
  Random random(7);
  for (const kernels::Cores& cores : all_cores()) {
    for (const Element type : kFloating) {
      for (const auto [rows, width] : kExtents) {
        body(cores, type, rows, width, random);
      }
    }
  }
}

// The terms that make up a result are of the order of 1, and may cancel.
Near near(double exact, Element type) { return {exact, rounding_of(type), 2e-5}; }

}  // namespace

TEST_CASE("rms norm and its gradient") {
  for_each_case([](const auto& cores, Element type, int64_t rows, int64_t width, Random& random) {
    const int64_t count = rows * width;
    Numbers x = drawn(type, count, random);
    Numbers dy = drawn(type, count, random);
    Numbers gain = drawn(type, width, random);
    Numbers y(type, count);
    Numbers dx(type, count);
    std::vector<float> rstd(rows);
    std::vector<float> dgain(width);
    compute(
        kernels::RmsNorm{
            type, rows, width, {gain.data(), type}, 0.25F, x.data(), y.data(), rstd.data()},
        cores);
    compute(kernels::RmsNormGradient{type,
                                     rows,
                                     width,
                                     {gain.data(), type},
                                     dy.data(),
                                     x.data(),
                                     rstd.data(),
                                     dx.data(),
                                     dgain.data()},
            cores);
    std::vector<double> sums(width);
    for (int64_t first = 0; first < count; first += width) {
      double squares = 0;
      double along = 0;
      for (int64_t i = 0; i < width; ++i) {
        squares += x[first + i] * x[first + i] / static_cast<double>(width);
        along += dy[first + i] * gain[i] * x[first + i] / static_cast<double>(width);
      }
      const double r = 1 / std::sqrt(squares + 0.25);
      for (int64_t i = 0, at = first; i < width; ++i, ++at) {
        REQUIRE(y[at] == near(x[at] * r * gain[i], type));
        REQUIRE(dx[at] == near(r * dy[at] * gain[i] - r * r * r * x[at] * along, type));
        sums[i] += dy[at] * x[at] * r;
      }
    }
    for (int64_t i = 0; i < width; ++i) {
      REQUIRE(dgain[i] == near(sums[i], Element::kFloat32));
    }
  });
}

TEST_CASE("swiglu and its gradient") {
  for_each_case([](const auto& cores, Element type, int64_t rows, int64_t width, Random& random) {
    Numbers x = drawn(type, 2 * rows * width, random);
    Numbers dy = drawn(type, rows * width, random);
    Numbers y(type, rows * width);
    Numbers dx(type, 2 * rows * width);
    compute(kernels::Swiglu{type, rows, width, x.data(), y.data()}, cores);
    compute(kernels::Swiglu{type, rows, width, x.data(), dx.data(), dy.data()}, cores);
    for (int64_t i = 0; i < rows * width; ++i) {
      const int64_t a = i + i / width * width;
      const int64_t b = a + width;
      const double open = 1 / (1 + std::exp(-x[a]));
      REQUIRE(y[i] == near(x[a] * open * x[b], type));
      REQUIRE(dx[a] == near(dy[i] * x[b] * (open + x[a] * open * (1 - open)), type));
      REQUIRE(dx[b] == near(dy[i] * x[a] * open, type));
    }
  });
}

TEST_CASE("rotary in place with shared tables") {
  for_each_case([](const auto& cores, Element type, int64_t rows, int64_t width, Random& random) {
    const Numbers x = drawn(type, 2 * rows * width, random);
    Numbers cos = drawn(type, rows * width, random);
    Numbers sin = drawn(type, rows * width, random);
    for (const int form : {0, 1, 2, 3}) {
      const bool neighbours = (form & 1) != 0;
      const bool transposed = (form & 2) != 0;
      Numbers y = x;
      const kernels::StridedRows in_place{y.data(), {rows * width, width, 0}};
      compute(kernels::Rotary{type,
                              {2, rows, 1},
                              width,
                              neighbours,
                              transposed,
                              in_place,
                              {cos.data(), {0, width, 0}},
                              {sin.data(), {0, width, 0}},
                              in_place},
              cores);
      for (int64_t i = 0; i < y.size(); ++i) {
        const int64_t distance = neighbours ? 1 : width / 2;
        const bool leads = i / distance % 2 == 0;
        const int64_t partner = leads ? i + distance : i - distance;
        const double turned = x[partner] * sin[(transposed ? partner : i) % sin.size()];
        REQUIRE(y[i] ==
                near(x[i] * cos[i % cos.size()] + (leads == transposed ? turned : -turned), type));
      }
    }
  });
}

}  // namespace softnpu::test
