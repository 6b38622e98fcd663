#include <string>

#include "kernels/conv/convolution.h"
#include "matchers.h"
#include "test_cores.h"
#include "test_numbers.h"

namespace softnpu::test {
namespace {

using kernels::Convolution;
using kernels::Window;

enum Part { kInput, kWeight, kOutput };

struct Values {
  Values(Element type, int64_t count, Random& random) : numbers(type, count) {
    for (int64_t i = 0; i < count; ++i) {
      exact.push_back(numbers.draw(i, random));
    }
  }

  Numbers numbers;
  std::vector<double> exact;
};

// Calls body(input, weight, output) with the indices of every term of the definition.
template <class Body>
void for_each_term(const Convolution& c, const Body& body) {
  const auto read = [](const Window& w, int64_t out, int64_t tap) {
    const int64_t in = out * w.stride - w.padding + tap * w.dilation;
    return in < w.in ? in : -1;
  };
  for (int64_t pixel = 0; pixel < c.out_pixels(); ++pixel) {
    for (int64_t tap = 0; tap < c.taps(); ++tap) {
      const int64_t x = read(c.x, pixel % c.x.out, tap % c.x.taps);
      const int64_t y = read(c.y, pixel / c.x.out % c.y.out, tap / c.x.taps % c.y.taps);
      const int64_t z = read(c.z, pixel / c.x.out / c.y.out, tap / c.x.taps / c.y.taps);
      for (int64_t item = 0; x >= 0 && y >= 0 && z >= 0 && item < c.batch * c.groups; ++item) {
        for (int64_t out = 0; out < c.out_channels; ++out) {
          const int64_t filter = item % c.groups * c.out_channels + out;
          for (int64_t in = 0; in < c.in_channels; ++in) {
            body((item * c.in_channels + in) * c.in_pixels() + (z * c.y.in + y) * c.x.in + x,
                 (filter * c.in_channels + in) * c.taps() + tap,
                 (item * c.out_channels + out) * c.out_pixels() + pixel);
          }
        }
      }
    }
  }
}

void check_part(const Convolution& c, Part written, Random& random, bool with_infinity = false) {
  Values parts[] = {{c.type, c.batch * c.groups * c.in_channels * c.in_pixels(), random},
                    {c.type, c.groups * c.out_channels * c.in_channels * c.taps(), random},
                    {c.type, c.batch * c.groups * c.out_channels * c.out_pixels(), random}};
  if (with_infinity) {
    const int64_t index = random.between(0, parts[kInput].numbers.size() - 1);
    parts[kInput].numbers.set_bits(index, 0x7f800000);
    parts[kInput].exact[index] = INFINITY;
  }
  const int64_t channels = c.groups * (written == kInput ? c.in_channels : c.out_channels);
  const int64_t pixels = written == kInput ? c.in_pixels() : c.out_pixels();
  Values bias(c.type, channels, random);
  const bool biased = written != kWeight && random.one_in(2);

  std::vector<double> expected(parts[written].exact.size());
  std::vector<int> terms(expected.size());
  for (int64_t i = 0; biased && i < std::ssize(expected); ++i) {
    expected[i] = bias.exact[i / pixels % channels];
  }
  for_each_term(c, [&](int64_t input, int64_t weight, int64_t output) {
    const int64_t at[] = {input, weight, output};
    const int a = (written + 1) % 3;
    const int b = (written + 2) % 3;
    expected[at[written]] += parts[a].exact[at[a]] * parts[b].exact[at[b]];
    ++terms[at[written]];
  });

  Numbers& got = parts[written].numbers;
  const auto compute = [&](const kernels::Cores& cores) {
    got = Numbers(c.type, got.size());
    constexpr decltype(&kernels::convolve) kFunctions[] = {
        kernels::convolve_to_input, kernels::convolve_to_weight, kernels::convolve};
    kFunctions[written](c,
                        {parts[kInput].numbers.data(), parts[kWeight].numbers.data(),
                         parts[kOutput].numbers.data(), biased ? bias.numbers.data() : nullptr},
                        cores);
    return got;
  };
  for (const kernels::Cores& cores : all_cores()) {
    INFO("part ", written, " on ", cores.isa->name);
    const Numbers first = compute(cores);
    for (int64_t i = 0; i < got.size(); ++i) {
      REQUIRE(got[i] == Near{expected[i], rounding_of(c.type), 4e-6 * std::sqrt(terms[i] + 4)});
    }
    if (cores.threads > 1) {
      REQUIRE(compute(cores) == first);
    }
  }
}

void check_all_parts(const Convolution& c, Random& random) {
  for (const Part part : {kInput, kWeight, kOutput}) {
    check_part(c, part, random);
  }
}

Window sized(Window w) {
  w.in = std::max(w.in, (w.taps - 1) * w.dilation + 1 - 2 * w.padding);
  w.out = (w.in + 2 * w.padding - (w.taps - 1) * w.dilation - 1) / w.stride + 1;
  return w;
}

Window any_window(int64_t most, Random& random) {
  return sized({random.between(1, most), 0, random.between(1, 4),
                random.one_in(2) ? 1 : random.between(2, 4), random.between(0, 3),
                random.one_in(3) ? random.between(2, 3) : 1});
}

void check_random(uint64_t seed, int count, int64_t groups, int64_t least_channels,
                  int64_t most_channels) {
  Random random(seed);
  for (int i = 0; i < count; ++i) {
    const int64_t rank = random.between(1, 3);
    check_all_parts({kFloating[i % 3], random.between(1, 3), random.between(1, groups),
                     random.between(least_channels, most_channels),
                     random.between(least_channels, most_channels),
                     rank == 3 ? any_window(3, random) : Window{},
                     rank >= 2 ? any_window(rank == 2 ? 12 : 4, random) : Window{},
                     any_window(rank == 1 ? 300 : 20, random)},
                    random);
  }
}

Window three_taps(int64_t size, int64_t padding, int64_t dilation = 1) {
  return sized({size, 0, 3, 1, padding, dilation});
}

TEST_CASE("convolution depthwise matches float64") { check_random(1, 150, 12, 1, 1); }

TEST_CASE("convolution in small groups matches float64") { check_random(2, 100, 3, 1, 8); }

TEST_CASE("convolution with many channels matches float64") { check_random(3, 60, 2, 5, 24); }

TEST_CASE("convolution pointwise matches float64") {
  Random random(4);
  for (int i = 0; i < 60; ++i) {
    const int64_t pixels = i % 4 == 0 ? 1 << random.between(0, 5) : random.between(1, 70);
    check_all_parts({kFloating[i % 3],
                     random.between(1, 9),
                     random.between(1, 2),
                     random.between(1, 40),
                     random.between(1, 40),
                     {},
                     {},
                     {pixels, pixels}},
                    random);
  }
}

TEST_CASE("convolution 3 by 3 matches float64") {
  Random random(5);
  for (int i = 0; i < 15; ++i) {
    check_all_parts({kFloating[i % 3],
                     random.between(1, 4),
                     random.between(1, 2),
                     random.between(16, 35),
                     random.between(16, 35),
                     {},
                     three_taps(random.between(3, 15), random.between(0, 3)),
                     three_taps(random.between(3, 15), random.between(0, 3))},
                    random);
  }
  const auto check_output = [&](int64_t in, int64_t out, int64_t height, int64_t width) {
    check_part({Element::kFloat32, 1, 1, in, out, {}, three_taps(height, 1), three_taps(width, 1)},
               kOutput, random);
  };
  check_output(16, 16, 17, 71);     // regions in both directions
  check_output(270, 70, 10, 10);    // blocks of depth and of columns
  check_output(2048, 130, 10, 10);  // more weights than are transformed at once
}

TEST_CASE("convolution 3 by 3 with dilation matches float64") {
  Random random(8);
  for (int i = 0; i < 9; ++i) {
    const auto window = [&] {
      const int64_t dilation = random.between(1, 8);
      return three_taps(random.between(4, 6) * dilation + random.between(8, 9),
                        random.between(1, dilation), dilation);
    };
    const Convolution c{kFloating[i % 3], 1, 1, 16, 17, {}, window(), window()};
    REQUIRE(c.suits_winograd());
    check_part(c, i % 2 == 0 ? kOutput : kInput, random);
  }
}

TEST_CASE("convolution in many regions and blocks matches float64") {
  Random random(9);
  const auto halving = [](int64_t size) { return sized({size, 0, 3, 2, 1, 1}); };
  const auto check = [&](const Convolution& c) { check_all_parts(c, random); };
  check({Element::kFloat32, 1, 1, 2, 9, {}, halving(3), halving(1100)});         // parts of rows
  check({Element::kFloat16, 2, 2, 2, 9, halving(5), halving(41), halving(59)});  // of layers
  check({Element::kBFloat16, 23, 1, 9, 9, {}, halving(13), halving(13)});        // several images
  check({Element::kFloat32, 1, 1, 70, 300, {}, halving(5), halving(7)});  // blocks of channels
}

TEST_CASE("convolution that skips most of its input matches float64") {
  Random random(10);
  for (int i = 0; i < 30; ++i) {
    const auto window = [&](int64_t most) {
      return sized({random.between(1, most), 0, random.between(1, 3),
                    random.one_in(2) ? 1 : random.between(2, 20), random.between(0, 30),
                    random.between(1, 60)});
    };
    check_all_parts({kFloating[i % 3],
                     2,
                     1,
                     2,
                     9,
                     {},
                     i % 2 == 0 ? window(9) : Window{},
                     window(i % 2 == 0 ? 40 : 900)},
                    random);
  }
}

TEST_CASE("convolution with more taps than a block matches float64") {
  Random random(6);
  check_all_parts({Element::kFloat16, 2, 1, 2, 10, {}, {}, sized({900, 0, 400, 5, 7, 1})}, random);
}

TEST_CASE("convolution ignores the pixels under zero weights") {
  const Convolution c{Element::kFloat32, 2, 1, 16, 24, {}, three_taps(12, 1), three_taps(12, 1)};
  REQUIRE(c.suits_winograd());
  Random random(11);
  // Every channel, or so few that the others stay with Winograd's method.
  for (const int64_t step : {1, 11}) {
    Numbers input = drawn(c.type, c.batch * c.in_channels * c.in_pixels(), random);
    Numbers weight = drawn(c.type, c.out_channels * c.in_channels * 9, random);
    for (int64_t i = 0; i < weight.size(); ++i) {
      if (i % 9 >= 6 && i / (9 * c.in_channels) % step == 0) {
        weight.set_bits(i, 0);
      }
    }
    Numbers changed = input;
    for (int64_t i = 0; i < input.size(); ++i) {
      if (i / 12 % 12 >= 7) {
        changed.set_bits(i, std::bit_cast<uint32_t>(1e9F));
      }
    }
    for (const kernels::Cores& cores : all_cores()) {
      Numbers before(c.type, c.batch * c.out_channels * c.out_pixels());
      Numbers after = before;
      kernels::convolve(c, {input.data(), weight.data(), before.data()}, cores);
      kernels::convolve(c, {changed.data(), weight.data(), after.data()}, cores);
      for (int64_t i = 0; i < before.size(); ++i) {
        const bool masked = i / c.out_pixels() % c.out_channels % step == 0;
        REQUIRE((before[i] == after[i]) == (i / 12 % 12 < (masked ? 7 : 6)));
      }
    }
  }
}

TEST_CASE("convolution keeps an infinity to the outputs that read it") {
  Random random(7);
  for (int i = 0; i < 30; ++i) {
    const int64_t channels = i % 3 == 0 ? 16 : 1;
    const Convolution c{Element::kFloat32,   2, 2, channels, channels, {}, three_taps(9, 1),
                        three_taps(9, i % 2)};
    check_part(c, kOutput, random, true);
    check_part(c, kWeight, random, true);
  }
}

}  // namespace
}  // namespace softnpu::test
