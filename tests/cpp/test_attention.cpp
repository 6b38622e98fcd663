#include <algorithm>
#include <numeric>

#include "kernels/attention/attention.h"
#include "matchers.h"
#include "test_cores.h"
#include "test_numbers.h"

namespace softnpu::test {
namespace {

using kernels::Attention;
using kernels::Heads;
using kernels::Sequence;

// [items, heads, rows, columns], with its dimensions in memory in a random order.
class Array {
 public:
  Array(Element type, std::array<int64_t, 4> sizes, Random& random)
      : numbers_(type, sizes[0] * sizes[1] * sizes[2] * sizes[3]), type_(type) {
    std::array<int, 4> order = {3, 2, 1, 0};
    std::swap(order[1], order[random.between(1, 3)]);
    if (random.one_in(6)) {
      std::swap(order[0], order[1]);
    }
    int64_t stride = 1;
    for (const int dim : order) {
      strides_[dim] = sizes[dim] == 1 ? 0 : stride;
      stride *= sizes[dim];
    }
  }

  void draw(Random& random) {
    for (int64_t index = 0; index < numbers_.size(); ++index) {
      numbers_.draw(index, random);
    }
  }

  int64_t index(int64_t item, int64_t head, int64_t row, int64_t column) const {
    return item * strides_[0] + head * strides_[1] + row * strides_[2] + column * strides_[3];
  }
  double at(int64_t item, int64_t head, int64_t row, int64_t column) const {
    return numbers_[index(item, head, row, column)];
  }
  Heads heads() {
    return {numbers_.data(), type_, strides_[0], strides_[1], strides_[2], {strides_[3]}};
  }
  Numbers& numbers() { return numbers_; }

  void require_close_to(const std::vector<double>& expected) const {
    double error = 0;
    double norm = 0;
    for (int64_t index = 0; index < numbers_.size(); ++index) {
      if (numbers_[index] != expected[index]) {
        error += std::pow(numbers_[index] - expected[index], 2);
      }
      norm += std::isinf(expected[index]) ? 0 : std::pow(expected[index], 2);
    }
    REQUIRE(std::sqrt(error) <= (1e-5 + 2 * rounding_of(type_)) * (std::sqrt(norm) + 1));
  }

 private:
  Numbers numbers_;
  Element type_;
  std::array<int64_t, 4> strides_{};
};

struct Result {
  Result(Element type, std::array<int64_t, 4> sizes, Random& random)
      : actual(type, sizes, random), expected(actual.numbers().size()) {}

  double& at(int64_t item, int64_t head, int64_t row, int64_t column) {
    return expected[actual.index(item, head, row, column)];
  }
  Heads cleared(int byte = 0xff) {
    const Heads heads = actual.heads();
    std::fill_n(static_cast<char*>(heads.data), expected.size() * size_of(heads.type), byte);
    return heads;
  }
  void check(std::string_view name) const {
    INFO(name);
    actual.require_close_to(expected);
  }

  Array actual;
  std::vector<double> expected;
};

// Packed sequences of random sizes and options. Forward-only ones have pages and extra columns.
Attention random_attention(Random& random, bool forward_only) {
  Attention a;
  a.key_heads = random.between(1, 2);
  a.heads = a.key_heads * random.between(1, 3);
  a.key_width = random.between(1, random.one_in(4) ? 300 : 40);
  a.value_width = random.between(1, random.one_in(4) ? 150 : 40);
  a.extra_width = forward_only && random.one_in(2) ? random.between(1, 20) : 0;
  a.scale = 1 / std::sqrt(static_cast<float>(a.key_width));
  a.bias_scale = 0.5F;
  a.true_hides = random.one_in(2);
  const bool is_long = a.key_width + a.value_width < 50 && !random.one_in(3);
  const bool is_decoding = !is_long && random.one_in(3);
  Sequence next;
  for (int64_t count = is_long || is_decoding ? 1 : random.between(1, 3); count > 0; --count) {
    next.queries = random.between(0, is_long ? 420 : (is_decoding || random.one_in(2) ? 4 : 40));
    next.keys = random.between(0, is_long || next.queries < 5 ? 600 : 70);
    next.mask_row = random.between(0, 2);
    next.mask_column = random.between(0, 2);
    next.band = {};
    if (random.one_in(2)) {
      next.band.ahead = random.between(-5, 5) + (random.one_in(2) ? next.keys - next.queries : 0);
    }
    if (random.one_in(3)) {
      next.band.behind = random.between(-next.keys / 2, 80);
    }
    next.prefix = random.one_in(4) ? random.between(0, next.keys) : 0;
    a.sequences.push_back(next);
    next.first_query += next.queries;
    next.first_key += next.keys;
  }
  return a;
}

class Trial {
 public:
  Trial(uint64_t seed, bool forward_only)
      : random_(seed), a_(random_attention(random_, forward_only)), forward_only_(forward_only) {
    for (Array* array : {&query_, &key_, &value_, &extra_query_, &extra_key_, &bias_, &mask_,
                         &sinks_, &out_gradient_}) {
      array->draw(random_);
    }
    for (int64_t index = 0; index < mask_.numbers().size(); ++index) {
      mask_.numbers().set_bits(index, random_.one_in(2) ? 0 : random_.between(1, 255));
    }
    a_.query = query_.heads();
    a_.key = key_.heads();
    a_.value = value_.heads();
    a_.extra_query = extra_query_.heads();
    a_.extra_key = extra_key_.heads();
    a_.bias = random_.one_in(2) ? bias_.heads() : Heads{};
    a_.mask = random_.one_in(2) ? mask_.heads() : Heads{};
    a_.sinks = random_.one_in(3) ? static_cast<float*>(sinks_.numbers().data()) : nullptr;
    if (random_.one_in(3)) {
      bits_.resize(a_.heads * rows_ * keys_ / 8 + 1);
      std::ranges::generate(bits_, [&] { return random_.between(0, 255); });
      a_.dropout = {.dropped = 0.5, .kept_bits = bits_.data()};
    }
    if (forward_only) {
      table_.resize(items_ * pages_);
      std::ranges::generate(table_, [&] { return random_.between(0, pages_ - 1); });
      a_.pages = {table_.data(), pages_, page_rows_};
    }
    int64_t pair = 0;
    for (int64_t item = 0; item < items_; ++item) {
      for (int64_t head = 0; head < a_.heads; ++head) {
        for (int64_t row = 0; row < a_.sequences[item].queries; ++row) {
          work_out(item, head, row, pair);
          pair += a_.sequences[item].keys;
        }
      }
    }
  }

  void check(const kernels::Cores& cores) {
    a_.out = out_.cleared();
    a_.max = max_.cleared();
    a_.sum = with_sum_ ? sum_.cleared() : Heads{};
    kernels::attend(a_, cores);
    out_.check("out");
    max_.check("max");
    if (with_sum_) {
      sum_.check("sum");
    }
    if (forward_only_) {
      return;
    }
    auto* sinks = static_cast<float*>(sink_gradient_.cleared().data);
    kernels::attend_backward(
        a_,
        {out_gradient_.heads(), query_gradient_.cleared(), key_gradient_.cleared(),
         value_gradient_.cleared(), bias_gradient_.cleared(0), a_.sinks ? sinks : nullptr},
        cores);
    query_gradient_.check("query_gradient");
    key_gradient_.check("key_gradient");
    value_gradient_.check("value_gradient");
    bias_gradient_.check("bias_gradient");
    if (a_.sinks != nullptr) {
      sink_gradient_.check("sink_gradient");
    }
  }

 private:
  double key_like(const Array& array, int64_t item, int64_t head, int64_t key, int64_t at) const {
    const int64_t row = a_.sequences[item].first_key + key;
    return forward_only_
               ? array.at(table_[item * pages_ + row / page_rows_], head, row % page_rows_, at)
               : array.at(0, head, row, at);
  }

  double score(int64_t item, int64_t head, int64_t i, int64_t j) const {
    const Sequence& s = a_.sequences[item];
    const int64_t key_head = head / (a_.heads / a_.key_heads);
    const auto of_pair = [&](const Array& array) {
      return array.at(item, head, s.mask_row + i, s.mask_column + j);
    };
    if (j < i - s.band.behind || (j > i + s.band.ahead && j >= s.prefix) ||
        (a_.mask.data != nullptr && (of_pair(mask_) != 0) == a_.true_hides)) {
      return -HUGE_VAL;
    }
    double dot = 0;
    for (int64_t d = 0; d < a_.key_width; ++d) {
      dot += query_.at(0, head, s.first_query + i, d) * key_like(key_, item, key_head, j, d);
    }
    for (int64_t d = 0; d < a_.extra_width; ++d) {
      dot += extra_query_.at(0, head, s.first_query + i, d) *
             key_like(extra_key_, item, key_head, j, d);
    }
    return a_.scale * dot + (a_.bias.data == nullptr ? 0 : a_.bias_scale * of_pair(bias_));
  }

  void work_out(int64_t item, int64_t head, int64_t i, int64_t first_pair) {
    const Sequence& s = a_.sequences[item];
    const int64_t row = s.first_query + i;
    const int64_t key_head = head / (a_.heads / a_.key_heads);
    std::vector<double> p(s.keys + 1, a_.sinks == nullptr ? -HUGE_VAL : a_.sinks[head]);
    for (int64_t j = 0; j < s.keys; ++j) {
      p[j] = score(item, head, i, j);
    }
    const double highest = std::ranges::max(p);
    for (double& each : p) {
      each = std::isinf(each) ? 0 : std::exp(each - highest);
    }
    const double total = std::accumulate(p.begin(), p.end(), 0.0);
    max_.at(0, head, row, 0) = with_sum_ ? highest : highest + std::log(total);
    sum_.at(0, head, row, 0) = total;
    if (total == 0) {
      return;
    }

    std::vector<double> slopes(s.keys);
    double mean_slope = 0;
    for (int64_t j = 0; j < s.keys; ++j) {
      const int64_t pair = first_pair + j;
      const double factor = bits_.empty() ? 1 : 2 * (bits_[pair / 8] >> pair % 8 & 1);
      p[j] /= total;
      for (int64_t d = 0; p[j] > 0 && d < a_.value_width; ++d) {
        const double value = key_like(value_, item, key_head, j, d);
        const double gradient = factor * out_gradient_.at(0, head, row, d);
        out_.at(0, head, row, d) += p[j] * factor * value;
        value_gradient_.at(0, key_head, s.first_key + j, d) += p[j] * gradient;
        slopes[j] += gradient * value;
      }
      mean_slope += p[j] * slopes[j];
    }
    sink_gradient_.at(0, 0, 0, head) -= p.back() / total * mean_slope;
    for (int64_t j = 0; !forward_only_ && j < s.keys; ++j) {
      const double slope = p[j] * (slopes[j] - mean_slope);
      bias_gradient_.at(item, head, s.mask_row + i, s.mask_column + j) = a_.bias_scale * slope;
      for (int64_t d = 0; p[j] > 0 && d < a_.key_width; ++d) {
        query_gradient_.at(0, head, row, d) +=
            a_.scale * slope * key_like(key_, item, key_head, j, d);
        key_gradient_.at(0, key_head, s.first_key + j, d) +=
            a_.scale * slope * query_.at(0, head, row, d);
      }
    }
  }

  Element any_type() { return kFloating[random_.between(0, 2)]; }
  std::array<int64_t, 4> like_query(int64_t width) const { return {1, a_.heads, rows_, width}; }
  std::array<int64_t, 4> like_key(int64_t width) const { return {1, a_.key_heads, keys_, width}; }
  std::array<int64_t, 4> stored_key(int64_t width) const {
    return forward_only_ ? std::array{pages_, a_.key_heads, page_rows_, width} : like_key(width);
  }
  std::array<int64_t, 4> like_pairs() const { return {items_, a_.heads, rows_ + 2, keys_ + 2}; }

  Random random_;
  Attention a_;
  bool forward_only_;
  bool with_sum_ = random_.one_in(2);
  int64_t items_ = std::ssize(a_.sequences);
  int64_t rows_ = a_.sequences.back().first_query + a_.sequences.back().queries;
  int64_t keys_ = a_.sequences.back().first_key + a_.sequences.back().keys;
  int64_t page_rows_ = random_.between(1, 40);
  int64_t pages_ = keys_ / page_rows_ + 1;
  std::vector<int32_t> table_;
  std::vector<uint8_t> bits_;

  Array query_{any_type(), like_query(a_.key_width), random_};
  Array key_{any_type(), stored_key(a_.key_width), random_};
  Array value_{forward_only_ && random_.one_in(4) ? Element::kInt8 : any_type(),
               stored_key(a_.value_width), random_};
  Array extra_query_{any_type(), like_query(a_.extra_width), random_};
  Array extra_key_{any_type(), stored_key(a_.extra_width), random_};
  Array bias_{any_type(), like_pairs(), random_};
  Array mask_{Element::kInt8, like_pairs(), random_};
  Array sinks_{Element::kFloat32, {1, 1, 1, a_.heads}, random_};
  Array out_gradient_{any_type(), like_query(a_.value_width), random_};
  // Backward reads the output, so rounding it would hide smaller errors.
  Result out_{forward_only_ ? any_type() : Element::kFloat32, like_query(a_.value_width), random_};
  Result max_{Element::kFloat32, like_query(1), random_};
  Result sum_{Element::kFloat32, like_query(1), random_};
  Result query_gradient_{any_type(), like_query(a_.key_width), random_};
  Result key_gradient_{any_type(), like_key(a_.key_width), random_};
  Result value_gradient_{any_type(), like_key(a_.value_width), random_};
  Result bias_gradient_{Element::kFloat32, like_pairs(), random_};
  Result sink_gradient_{Element::kFloat32, {1, 1, 1, a_.heads}, random_};
};

void check_trials(uint64_t count, bool forward_only) {
  for (uint64_t seed = 0; seed < count; ++seed) {
    Trial trial(seed, forward_only);
    for (const kernels::Cores& cores : all_cores()) {
      trial.check(cores);
    }
  }
}

}  // namespace

TEST_CASE("attention and its gradients match float64") { check_trials(60, false); }

TEST_CASE("attention reads pages and extra columns") { check_trials(60, true); }

// With even scores and the identity for values, the output shows which weights were kept.
TEST_CASE("attention drops the same weights everywhere") {
  constexpr int64_t kRows = 100;
  constexpr int64_t kKeys = 301;
  float zero = 0;
  std::vector<float> identity(kKeys * kKeys);
  for (int64_t key = 0; key < kKeys; ++key) {
    identity[key * kKeys + key] = 1;
  }
  Attention a{.sequences = {{kRows, kKeys}}, .heads = 2, .key_width = 1, .value_width = kKeys};
  a.query = a.key = {&zero};
  a.value = {.data = identity.data(), .row_stride = kKeys};
  const auto kept = [&](uint64_t offset, const kernels::Cores& cores) {
    std::vector<float> out(2 * kRows * kKeys);
    a.out = {.data = out.data(), .head_stride = kRows * kKeys, .row_stride = kKeys};
    a.dropout = {0.25, 7, offset};
    kernels::attend(a, cores);
    return out;
  };
  const std::vector<float> first = kept(0, all_cores()[0]);
  const auto share = [&](auto holds) {
    double count = 0;
    for (size_t at = 0; at < first.size(); ++at) {
      count += holds(at);
    }
    return count / static_cast<double>(first.size());
  };
  REQUIRE(std::abs(share([&](size_t at) { return first[at] == 0; }) - 0.25) < 0.01);
  for (const int64_t step : {int64_t{1}, int64_t{16}, int64_t{64}, kKeys, kRows * kKeys}) {
    const auto both = [&](size_t at) { return first[at] + first[(at + step) % first.size()] == 0; };
    REQUIRE(std::abs(share(both) - 0.0625) < 0.005);
  }
  for (const kernels::Cores& cores : all_cores()) {
    REQUIRE(kept(0, cores) == first);
    REQUIRE(kept(4, cores) != first);
  }
}

}  // namespace softnpu::test
