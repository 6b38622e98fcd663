#include "kernels/elementwise/norms.h"
#include "matchers.h"
#include "test_cores.h"
#include "test_numbers.h"

namespace softnpu::test {
namespace {

using kernels::Norm;

// One sum for each statistic, divided by the number of its elements.
template <class Term>
std::vector<double> means_of(const Norm& n, const std::vector<int64_t>& owners, const Term& term) {
  std::vector<double> means(n.over_batch ? n.groups : n.batch * n.groups);
  const auto share = static_cast<double>(means.size()) / static_cast<double>(owners.size());
  for (int64_t i = 0; i < std::ssize(owners); ++i) {
    means[owners[i]] += term(i) * share;
  }
  return means;
}

void check_norm(Norm n, Random& random) {
  const int64_t count = n.batch * n.channels * n.pixels;
  Numbers x = drawn(n.type, count, random);
  Numbers dy = drawn(n.type, count, random);
  Numbers gain = drawn(n.type, n.channels, random);
  Numbers bias = drawn(Element::kFloat32, n.channels, random);
  const auto channel = [&](int64_t i) { return i / n.pixels % n.channels; };
  std::vector<int64_t> owner(count);
  for (int64_t i = 0; i < count; ++i) {
    owner[i] = n.over_batch ? channel(i) : i / (n.channels / n.groups * n.pixels);
  }
  const auto mean = means_of(n, owner, [&](int64_t i) { return x[i]; });
  const auto variance =
      means_of(n, owner, [&](int64_t i) { return std::pow(x[i] - mean[owner[i]], 2); });
  const auto rstd = [&](int64_t i) { return 1 / std::sqrt(variance[owner[i]] + 0.25); };
  const auto unit = [&](int64_t i) { return (x[i] - mean[owner[i]]) * rstd(i); };
  const auto slope = [&](int64_t i) { return dy[i] * gain[channel(i)]; };
  const auto level = means_of(n, owner, slope);
  const auto along = means_of(n, owner, [&](int64_t i) { return slope(i) * unit(i); });
  const auto within = [](double exact, double share, double slack = 2e-5) {
    return Near{exact, share, slack};
  };

  for (const kernels::Cores& cores : all_cores()) {
    Numbers y(n.type, count);
    Numbers dx(n.type, count);
    std::vector<float> means(mean.size());
    std::vector<float> rstds(mean.size());
    std::vector<float> dgain(n.channels);
    std::vector<float> dbias(n.channels);
    n.in = x.data();
    n.gain = {gain.data(), n.type};
    n.mean = means.data();
    n.rstd = rstds.data();
    compute(n, kernels::NormOutput{{bias.data(), Element::kFloat32}, 0.25, y.data()}, cores);
    compute(n, kernels::NormGradients{dy.data(), dx.data(), dgain.data(), dbias.data()}, cores);
    std::vector<double> to_gain(n.channels);
    std::vector<double> to_bias(n.channels);
    for (int64_t i = 0; i < count; ++i) {
      const double rounding = rounding_of(n.type);
      REQUIRE(y[i] == within(unit(i) * gain[channel(i)] + bias[channel(i)], rounding));
      REQUIRE(dx[i] ==
              within((slope(i) - level[owner[i]] - unit(i) * along[owner[i]]) * rstd(i), rounding));
      to_gain[channel(i)] += dy[i] * unit(i);
      to_bias[channel(i)] += dy[i];
    }
    const double slack = 4e-6 * std::sqrt(n.batch * n.pixels);
    for (int64_t c = 0; c < n.channels; ++c) {
      REQUIRE(dgain[c] == within(to_gain[c], 1e-6, slack));
      REQUIRE(dbias[c] == within(to_bias[c], 1e-6, slack));
    }
  }
}

}  // namespace

// The larger ones are enough for several threads.
TEST_CASE("layer group and batch norm and their gradients") {
  Random random(11);
  for (const Element type : kFloating) {
    for (const auto [batch, channels, pixels] :
         {std::array{1, 3, 1}, {5, 21, 3}, {70, 1101, 1}, {3, 6, 2103}, {130, 6, 18}}) {
      check_norm({type, batch, channels, pixels, 1}, random);
      check_norm({type, batch, channels, pixels, 3}, random);
      Norm over_batch{type, batch, channels, pixels, channels};
      over_batch.over_batch = true;
      check_norm(over_batch, random);
    }
  }
}

}  // namespace softnpu::test
