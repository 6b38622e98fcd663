// The weights are worked out again from the statistics (Dao et al., "FlashAttention"). With P the
// softmax, F dropout's factors and dY the output's gradient:
//
//   dZ = P * (F * (dY valueT) - rowsum(dY * out))
//   dvalue = (F * P)T dY        dkey = scale dZT query        dquery = scale dZ key
#include "kernels/attention/operands.simd.h"
#include "kernels/scratch.h"
#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// More than forward, since they are the depth of two of the products.
constexpr int64_t kBackwardStripRows = 8 * kTileRows;

// A weight below e to this power counts as zero. Its products could be subnormal, which is slow.
constexpr float kLeastExponent = -60;

// How far from 1 the weights of a whole row may add up.
constexpr float kMassError = 1e-4F;

// From this size on, a row's statistic is too coarse to give its weights back. A logsumexp has lost
// the number of ties, as in a row that a large negative bias masks whole, and a score that is
// summed in another order than in the forward pass is far from the highest.
constexpr float kCoarseStatistic = 0x1p16F;

// One block of a task's rows against all of its keys.
class Backward {
 public:
  Backward(const Attention& attention, const AttentionGradients& gradients,
           const AttentionTask& task, Span rows)
      : attention_(attention),
        gradients_(gradients),
        task_(task),
        rows_(attention, task, rows),
        key_(attention, task, attention.key, attention.key_width),
        value_(attention, task, attention.value, attention.value_width),
        stride_(left_stride(greater(key_.width(), value_.width()))),
        sum_stride_(padded_width(key_.width())),
        query_sums_(Scratch::of_floats(rows_.count() * sum_stride_)),
        queries_(Scratch::of_floats(rows_.count() * stride_)),
        out_gradients_(Scratch::of_floats(rows_.count() * stride_)),
        weights_(Scratch::of_floats(kBackwardStripRows * kScoreStride)),
        score_gradients_(Scratch::of_floats(kBackwardStripRows * kScoreStride)) {}

  void run(double* sink_sums) {
    const Span keys = rows_.visible({0, rows_.count()}, task_.keys);
    if (keys.size() == 0 && !task_.owns_rows) {
      return;
    }
    start();
    // The key is packed twice and the value once, and each has its sums.
    const int64_t step = keys_per_block(3 * key_.width() + 2 * value_.width());
    measure_coarse_rows(step);
    for (int64_t key = keys.begin; key < keys.end; key += step) {
      add({key, lesser(keys.end, key + step)});
    }
    if (task_.owns_rows) {
      finish(sink_sums);
    }
  }

 private:
  void start() {
    const Attention& a = attention_;
    float* outs = queries_.floats();  // until the queries are read
    rows_.read(a.out, a.value_width, 1, outs, stride_);
    rows_.read(gradients_.out, a.value_width, 1, out_gradients_.floats(), stride_);
    for (int64_t row = 0; row < rows_.count(); ++row) {
      Vec dot{};
      for (int64_t at = row * stride_; at < row * stride_ + a.value_width; at += kLanes) {
        dot = fma(load(outs + at), load(out_gradients_.floats() + at), dot);
      }
      const float total = a.sum.data == nullptr ? 1 : rows_.statistic(a.sum, row);
      facts_[row] = {shift_for(splat(rows_.statistic(a.max, row)))[0], total == 0 ? 0 : 1 / total,
                     sum_of_lanes(dot)};
    }
    rows_.read(a.query, a.key_width, a.scale, queries_.floats(), stride_);
    if (task_.owns_rows) {
      std::memset(query_sums_.floats(), 0, rows_.count() * sum_stride_ * sizeof(float));
    }
  }

  bool is_coarse(int64_t row) const {
    return __builtin_fabsf(facts_[row].shift) >= kCoarseStatistic;
  }

  // Recomputes the statistics of rows above kCoarseStatistic, and uses those that agree with the
  // given ones. The others cover more keys than this call has.
  void measure_coarse_rows(int64_t step) {
    const Attention& a = attention_;
    Span coarse{rows_.count(), 0};
    float highest[kHeldRows];
    float total[kHeldRows];
    for (int64_t row = 0; row < rows_.count(); ++row) {
      if (is_coarse(row)) {
        coarse = {lesser(coarse.begin, row), row + 1};
      }
      highest[row] = a.sinks == nullptr ? -kInfinity : a.sinks[rows_.head(row)];
      total[row] = highest[row] == -kInfinity ? 0 : 1;
    }
    if (coarse.size() <= 0) {
      return;
    }
    const Span all = rows_.visible(coarse, {0, task_.sequence->keys});
    const Scratch floats = Scratch::of_floats(Panels::packed_floats(key_.width(), step));
    const Panels key_columns = Panels::packed(floats.floats(), key_.width());
    for (int64_t key = all.begin; key < all.end; key += step) {
      const Span keys{key, lesser(all.end, key + step)};
      key_.pack_columns(keys, key_columns);
      for (int64_t first = coarse.begin; first < coarse.end; first += kBackwardStripRows) {
        const int64_t height = lesser(kBackwardStripRows, coarse.end - first);
        multiply_rows({queries_.floats() + first * stride_, stride_}, key_columns,
                      weights_.floats(), height, keys.size(), key_.width());
        for (int64_t row = first; row < first + height; ++row) {
          float* scores = weights_.floats() + (row - first) * kScoreStride;
          rows_.finish_scores(row, keys, scores);
          const Vec before = splat(highest[row]);
          highest[row] = max(splat(highest_of(scores, keys.size())), before)[0];
          const Vec shift = shift_for(splat(highest[row]));
          total[row] = total[row] * exp_of_negative(before - shift)[0] +
                       exponentiate(scores, keys.size(), shift[0]);
        }
      }
    }
    const bool is_logsumexp = a.sum.data == nullptr;
    for (int64_t row = coarse.begin; row < coarse.end; ++row) {
      Facts& facts = facts_[row];
      const float statistic = highest[row] + (is_logsumexp ? __builtin_logf(total[row]) : 0);
      if (is_coarse(row) &&
          __builtin_fabsf(statistic - facts.shift) <= 0x1p-20F * __builtin_fabsf(facts.shift)) {
        facts.shift = highest[row];
        facts.inverse_total = is_logsumexp ? 1 / total[row] : facts.inverse_total;
      }
    }
  }

  void add(Span keys) {
    const int64_t count = keys.size();
    const Scratch floats[] = {Scratch::of_floats(Panels::packed_floats(key_.width(), count)),
                              Scratch::of_floats(Panels::packed_floats(value_.width(), count)),
                              Scratch::of_floats(Panels::packed_floats(count, key_.width()))};
    const Panels key_columns = Panels::packed(floats[0].floats(), key_.width());
    const Panels value_columns = Panels::packed(floats[1].floats(), value_.width());
    const Panels key_rows = Panels::packed(floats[2].floats(), count);
    key_.pack_columns(keys, key_columns);
    value_.pack_columns(keys, value_columns);
    if (task_.owns_rows) {
      key_.pack_rows(keys, key_rows);
    }

    float* weights = weights_.floats();
    float* slopes = score_gradients_.floats();
    for (int64_t row = 0; row < rows_.count(); row += kBackwardStripRows) {
      const int64_t height = lesser(kBackwardStripRows, rows_.count() - row);
      const Span seen = rows_.visible({row, row + height}, keys);
      if (seen.size() == 0) {
        continue;
      }
      const int64_t skipped = seen.begin - keys.begin;
      float* queries = queries_.floats() + row * stride_;
      float* out_gradients = out_gradients_.floats() + row * stride_;
      multiply_rows({queries, stride_}, corner(key_columns, 0, skipped), weights, height,
                    seen.size(), key_.width());
      multiply_rows({out_gradients, stride_}, corner(value_columns, 0, skipped), slopes, height,
                    seen.size(), value_.width());
      for (int64_t i = 0; i < height; ++i) {
        differentiate(row + i, seen, weights + i * kScoreStride, slopes + i * kScoreStride);
      }
      if (task_.owns_rows) {
        multiply_panels({slopes, kScoreStride}, corner(key_rows, skipped, 0),
                        Panels::row_major(query_sums_.floats() + row * sum_stride_, sum_stride_),
                        height, key_.width(), seen.size(), true);
      }
      if (task_.key_sums != nullptr) {
        const int64_t stride = floats_per_key(attention_);
        float* sums = task_.key_sums + (seen.begin - task_.keys.begin) * stride;
        multiply_panels({slopes, 1, kScoreStride}, Panels::row_major(queries, stride_),
                        Panels::row_major(sums, stride), seen.size(), key_.width(), height, true);
        multiply_panels({weights, 1, kScoreStride}, Panels::row_major(out_gradients, stride_),
                        Panels::row_major(sums + sum_stride_, stride), seen.size(), value_.width(),
                        height, true);
      }
    }
  }

  // Turns a row of scores into F * P, and a row of dY valueT into dZ.
  void differentiate(int64_t row, Span keys, float* weights, float* slopes) const {
    rows_.finish_scores(row, keys, weights);
    const bool drops = attention_.dropout.dropped > 0;
    alignas(Vec) float factors[kHeldKeys];
    if (drops) {
      rows_.draw_dropout(row, keys, factors);
    }
    const Facts facts = facts_[row];
    Vec mass{};
    Vec residue{};
    for (int64_t at = 0; at < keys.size(); at += kLanes) {
      const Vec exponent = load(weights + at) - facts.shift;
      const Vec weight =
          keep(exp_of_negative(exponent), ~(exponent < kLeastExponent)) * facts.inverse_total;
      const Vec factor = drops ? load(factors + at) : splat(1);
      store(weights + at, weight * factor);
      const Vec slope = weight * (load(slopes + at) * factor - facts.dot);
      store(slopes + at, slope);
      store(factors + at, weight);
      mass += weight;
      residue += keep(slope, weight != 0);
    }
    // Where these keys hold all of the row's weight, dZ adds up to zero. What it leaves is the
    // rounding of a 16-bit `out`, which would swamp the small gradients of a sharp softmax.
    if (attention_.out.type != Element::kFloat32 &&
        __builtin_fabsf(sum_of_lanes(mass) - 1) < kMassError) {
      const Vec excess = splat(-sum_of_lanes(residue));
      for (int64_t at = 0; at < keys.size(); at += kLanes) {
        store(slopes + at, fma(load(factors + at), excess, load(slopes + at)));
      }
    }
    if (task_.owns_rows && gradients_.bias.data != nullptr) {
      rows_.write_bias_gradient(gradients_.bias, row, keys, slopes);
    }
  }

  void finish(double* sink_sums) const {
    const Attention& a = attention_;
    const int64_t first_head = task_.key_head * (a.heads / a.key_heads);
    float scales[kHeldRows];
    for (int64_t row = 0; row < rows_.count(); ++row) {
      scales[row] = a.scale;
      if (gradients_.sinks != nullptr) {
        const Facts& facts = facts_[row];
        const int64_t head = rows_.head(row);
        sink_sums[head - first_head] -=
            __builtin_expf(a.sinks[head] - facts.shift) * facts.inverse_total * facts.dot;
      }
    }
    rows_.write(gradients_.query, a.key_width, scales, query_sums_.floats(), sum_stride_);
  }

  struct Facts {
    float shift;
    float inverse_total;
    float dot;  // of the output and its gradient
  };

  const Attention& attention_;
  const AttentionGradients& gradients_;
  const AttentionTask& task_;
  const HeldRows rows_;
  const KeyRows key_, value_;
  const int64_t stride_, sum_stride_;
  const Scratch query_sums_;
  const Scratch queries_;  // scaled
  const Scratch out_gradients_;
  const Scratch weights_;
  const Scratch score_gradients_;
  Facts facts_[kHeldRows];
};

}  // namespace

void run_backward(const Attention& attention, const AttentionGradients& gradients,
                  const AttentionTask& task, double* sink_sums) {
  const int64_t floats = task.keys.size() * floats_per_key(attention);
  const Scratch own_sums = Scratch::of_floats(task.owns_keys ? floats : 0);
  AttentionTask summing = task;
  if (task.owns_keys) {
    summing.key_sums = own_sums.floats();
  }
  if (summing.key_sums != nullptr) {
    std::memset(summing.key_sums, 0, floats * sizeof(float));
  }
  for (int64_t row = task.rows.begin; row < task.rows.end; row += kHeldRows) {
    const Span rows{row, lesser(task.rows.end, row + kHeldRows)};
    Backward(attention, gradients, summing, rows).run(sink_sums);
  }
  if (task.owns_keys) {
    write_key_gradients(attention, gradients, summing, 1, 0);
  }
}

void write_key_gradients(const Attention& attention, const AttentionGradients& gradients,
                         const AttentionTask& task, int64_t count, int64_t stride) {
  const int64_t row_stride = floats_per_key(attention);
  float* sums = task.key_sums;
  for (int64_t share = 1; share < count; ++share) {
    for (int64_t at = 0; at < task.keys.size() * row_stride; at += kLanes) {
      store(sums + at, load(sums + at) + load(sums + share * stride + at));
    }
  }
  KeyRows(attention, task, gradients.key, attention.key_width).write(task.keys, sums, row_stride);
  KeyRows(attention, task, gradients.value, attention.value_width)
      .write(task.keys, sums + padded_width(attention.key_width), row_stride);
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
