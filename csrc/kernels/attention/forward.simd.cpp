// The softmax is taken block by block (Milakov and Gimelshein, "Online normalizer calculation for
// softmax"): when a row's maximum rises, what it has summed so far shrinks to match.
#include "kernels/attention/operands.simd.h"
#include "kernels/attention/streamed.simd.h"
#include "kernels/scratch.h"
#include "kernels/simd/flat.h"
#include "kernels/simd/math.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// The rows whose scores are held at a time. Few, so that little is done beyond a causal band.
constexpr int64_t kForwardStripRows = 4 * kTileRows;
static_assert(kMostStreamedRows <= kForwardStripRows);

class Forward {
 public:
  Forward(const Attention& attention, const AttentionTask& task)
      : attention_(attention),
        rows_(attention, task, task.rows),
        key_(attention, task, attention.key, attention.key_width),
        extra_key_(attention, task, attention.extra_key, attention.extra_width),
        value_(attention, task, attention.value, attention.value_width),
        keys_(rows_.visible({0, rows_.count()}, task.keys)),
        depth_(key_.width() + extra_key_.width()),
        query_stride_(left_stride(depth_)),
        sum_stride_(round_up(value_.width(), kLanes)),
        queries_(Scratch::of_floats(rows_.count() * query_stride_)),
        sums_(Scratch::of_floats(rows_.count() * sum_stride_)),
        scores_(Scratch::of_floats(kForwardStripRows * kScoreStride)) {
    std::memset(sums_.floats(), 0, rows_.count() * sum_stride_ * sizeof(float));
    for (int64_t row = 0; row < rows_.count(); ++row) {
      highest_[row] = -kInfinity;
      total_[row] = 0;
    }
  }

  void add_sinks() {
    for (int64_t row = 0; attention_.sinks != nullptr && row < rows_.count(); ++row) {
      highest_[row] = attention_.sinks[rows_.head(row)];
      total_[row] = highest_[row] == -kInfinity ? 0 : 1;
    }
  }

  void add_keys() {
    const Attention& a = attention_;
    rows_.read(a.query, a.key_width, a.scale, queries_.floats(), query_stride_);
    if (a.extra_width > 0) {
      rows_.read(a.extra_query, a.extra_width, a.scale, queries_.floats() + a.key_width,
                 query_stride_);
    }
    const bool streams = rows_.count() <= kMostStreamedRows && key_.has_adjacent_columns() &&
                         extra_key_.has_adjacent_columns() && value_.has_adjacent_columns();
    const int64_t step = keys_per_block(depth_ + value_.width());
    for (int64_t key = keys_.begin; key < keys_.end; key += step) {
      const Span keys{key, lesser(keys_.end, key + step)};
      streams ? add_streamed(keys) : add_packed(keys);
    }
  }

  void save(float* partial) const {
    const int64_t width = value_.width();
    for (int64_t row = 0; row < rows_.count(); ++row) {
      float* to = partial + row * floats_per_partial_row(attention_);
      std::memcpy(to, sums_.floats() + row * sum_stride_, width * sizeof(float));
      to[width] = highest_[row];
      to[width + 1] = total_[row];
    }
  }

  void add_saved(const float* partial) {
    const int64_t width = value_.width();
    for (int64_t row = 0; row < rows_.count(); ++row) {
      const float* from = partial + row * floats_per_partial_row(attention_);
      const Vec highest = max(splat(from[width]), splat(highest_[row]));
      const Vec ours = exp_of_negative(highest_[row] - shift_for(highest));
      const Vec theirs = exp_of_negative(from[width] - shift_for(highest));
      float* sums = sums_.floats() + row * sum_stride_;
      for_each_vector(0, width, [&](auto place) {
        store(sums + place.at, load(sums + place.at) * ours + place.get(from) * theirs);
      });
      highest_[row] = highest[0];
      total_[row] = total_[row] * ours[0] + from[width + 1] * theirs[0];
    }
  }

  void finish() {
    const Attention& a = attention_;
    float inverses[kHeldRows];
    for (int64_t row = 0; row < rows_.count(); ++row) {
      inverses[row] = total_[row] == 0 ? 0 : 1 / total_[row];
      if (a.sum.data != nullptr) {
        record(a.max, row, highest_[row]);
        record(a.sum, row, total_[row]);
      } else if (a.max.data != nullptr) {
        record(a.max, row, highest_[row] + __builtin_logf(total_[row]));
      }
    }
    rows_.write(a.out, a.value_width, inverses, sums_.floats(), sum_stride_);
  }

 private:
  void add_streamed(Span keys) {
    const int64_t count = rows_.count();
    stream_scores(key_, keys, {queries_.floats(), query_stride_}, count, scores_.floats(), false);
    if (extra_key_.width() > 0) {
      stream_scores(extra_key_, keys, {queries_.floats() + key_.width(), query_stride_}, count,
                    scores_.floats(), true);
    }
    weigh({0, count}, keys);
    stream_values(value_, keys, scores_.floats(), count, sums_.floats(), sum_stride_);
  }

  void add_packed(Span keys) {
    const Scratch key_floats = Scratch::of_floats(Panels::packed_floats(depth_, keys.size()));
    const Scratch value_floats =
        Scratch::of_floats(Panels::packed_floats(keys.size(), value_.width()));
    const Panels key = Panels::packed(key_floats.floats(), depth_);
    const Panels value = Panels::packed(value_floats.floats(), keys.size());
    key_.pack_columns(keys, key);
    if (extra_key_.width() > 0) {
      extra_key_.pack_columns(keys, corner(key, key_.width(), 0));
    }
    value_.pack_rows(keys, value);

    for (int64_t row = 0; row < rows_.count(); row += kForwardStripRows) {
      const Span strip{row, lesser(rows_.count(), row + kForwardStripRows)};
      const Span seen = rows_.visible(strip, keys);
      if (seen.size() == 0) {
        continue;
      }
      const int64_t skipped = seen.begin - keys.begin;
      multiply_rows({queries_.floats() + row * query_stride_, query_stride_},
                    corner(key, 0, skipped), scores_.floats(), strip.size(), seen.size(), depth_);
      weigh(strip, seen);
      multiply_panels({scores_.floats(), kScoreStride}, corner(value, skipped, 0),
                      Panels::row_major(sums_.floats() + row * sum_stride_, sum_stride_),
                      strip.size(), value_.width(), seen.size(), true);
    }
  }

  // Turns the strip's scores into the weights of the values. Each step is taken for all rows before
  // the next, so that no row waits for its own maximum.
  void weigh(Span strip, Span keys) {
    constexpr int64_t kRoom = round_up(kForwardStripRows, kLanes);
    alignas(Vec) float shifts[kRoom] = {};
    alignas(Vec) float shrinks[kRoom] = {};
    for (int64_t i = 0; i < strip.size(); ++i) {
      rows_.finish_scores(strip.begin + i, keys, scores_of(i));
      float& highest = highest_[strip.begin + i];
      const float here = highest_of(scores_of(i), keys.size());
      shrinks[i] = highest;
      shifts[i] = highest = here > highest ? here : highest;
    }
    for (int64_t i = 0; i < strip.size(); i += kLanes) {
      const Vec shift = shift_for(load(shifts + i));
      store(shifts + i, shift);
      store(shrinks + i, exp_of_negative(load(shrinks + i) - shift));
    }
    for (int64_t i = 0; i < strip.size(); ++i) {
      const int64_t row = strip.begin + i;
      if (shrinks[i] != 1 && total_[row] != 0) {
        float* sums = sums_.floats() + row * sum_stride_;
        for (int64_t at = 0; at < sum_stride_; at += kLanes) {
          store(sums + at, load(sums + at) * shrinks[i]);
        }
      }
      total_[row] = total_[row] * shrinks[i] + exponentiate(scores_of(i), keys.size(), shifts[i]);
      if (attention_.dropout.dropped > 0) {
        drop(row, keys, scores_of(i));
      }
    }
  }

  void drop(int64_t row, Span keys, float* weights) const {
    alignas(Vec) float factors[kHeldKeys];
    rows_.draw_dropout(row, keys, factors);
    for (int64_t at = 0; at < keys.size(); at += kLanes) {
      store(weights + at, load(weights + at) * load(factors + at));
    }
  }

  void record(const Heads& array, int64_t row, float value) const {
    float* copies = &rows_.statistic(array, row);
    for (int64_t copy = 0; copy < attention_.statistic_copies; ++copy) {
      copies[copy] = value;
    }
  }

  float* scores_of(int64_t strip_row) const { return scores_.floats() + strip_row * kScoreStride; }

  const Attention& attention_;
  const HeldRows rows_;
  const KeyRows key_, extra_key_, value_;
  const Span keys_;
  const int64_t depth_, query_stride_, sum_stride_;
  const Scratch queries_;  // scaled
  const Scratch sums_;     // of weighted values
  const Scratch scores_;
  float highest_[kHeldRows];
  float total_[kHeldRows];
};

}  // namespace

void run_forward(const Attention& attention, const AttentionTask& task, float* partial) {
  Forward forward(attention, task);
  if (task.keys.begin == 0) {
    forward.add_sinks();
  }
  forward.add_keys();
  partial == nullptr ? forward.finish() : forward.save(partial);
}

void merge_forward(const Attention& attention, const AttentionTask& task, const float* partials,
                   int64_t count, int64_t stride) {
  Forward forward(attention, task);
  for (int64_t index = 0; index < count; ++index) {
    forward.add_saved(partials + index * stride);
  }
  forward.finish();
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
