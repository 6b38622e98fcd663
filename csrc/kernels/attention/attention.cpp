#include "kernels/attention/attention.h"

#include <algorithm>
#include <atomic>

#include "base/rounding.h"
#include "kernels/attention/tasks.h"
#include "kernels/scratch.h"
#include "kernels/table.h"

namespace softnpu::kernels {
namespace {

using Tasks = std::vector<AttentionTask>;

// Fewer multiplications than this are not worth waking another thread.
constexpr double kGrain = 1 << 17;
// Reading a key costs about as much as multiplying it by this many rows.
constexpr int64_t kRowsPerRead = 12;
// Fewer rows than this do not repay the packing of their keys.
constexpr int64_t kLeastRows = 96;
constexpr int64_t kKeysPerTask = 512;
constexpr int64_t kTurnsPerThread = 32;
// What all threads together may hold of the keys' and the values' gradients.
constexpr int64_t kMostSumFloats = int64_t{16} << 20;
constexpr double kMostImbalance = 1.15;
// Backward takes five products for each pair, or seven if rows and keys have tasks of their own.
constexpr double kCostOfTwoCuts = 1.5;

// One task for each sequence and key head.
Tasks whole_tasks(const Attention& attention) {
  Tasks tasks;
  tasks.reserve(attention.sequences.size() * attention.key_heads);
  int64_t item = 0;
  int64_t pairs = 0;
  for (const Sequence& sequence : attention.sequences) {
    for (int64_t head = 0; head < attention.key_heads; ++head) {
      const int64_t rows = sequence.queries * (attention.heads / attention.key_heads);
      tasks.push_back({&sequence, item, pairs, head, {0, rows}, {0, sequence.keys}});
    }
    pairs += attention.heads * sequence.queries * sequence.keys;
    ++item;
  }
  return tasks;
}

double cost_of(const AttentionTask& task) {
  return static_cast<double>(task.rows.size() + kRowsPerRead) *
         static_cast<double>(task.keys.size() + kRowsPerRead);
}

double cost_of(const Tasks& tasks) {
  double cost = 0;
  for (const AttentionTask& task : tasks) {
    cost += cost_of(task);
  }
  return cost;
}

int64_t threads_for(const Attention& attention, const Tasks& tasks, const Cores& cores) {
  const int64_t width = attention.key_width + attention.extra_width + attention.value_width;
  const double grains = cost_of(tasks) * static_cast<double>(width) / kGrain;
  return static_cast<int64_t>(std::clamp<double>(grains, 1, cores.threads));
}

// Last rows first: under a causal band they have the most to do.
void append_pieces(AttentionTask task, int64_t pieces, Tasks& tasks) {
  const int64_t rows = task.rows.size();
  task.owns_keys = false;
  for (int64_t piece = pieces; piece > 0; --piece) {
    task.rows = {rows * (piece - 1) / pieces, rows * piece / pieces};
    tasks.push_back(task);
  }
}

// How many pieces of each of `count` tasks keep the threads busy until the end.
int64_t pieces_to_balance(int64_t count, int64_t threads) {
  const bool divides = count % threads == 0 || threads % count == 0;
  return threads == 1 ? 1 : ceil_div((divides ? 2 : 4) * threads, count);
}

Tasks cut_by_rows(const Tasks& wholes, int64_t threads) {
  const int64_t to_occupy = ceil_div(threads, std::ssize(wholes));
  const int64_t to_balance = pieces_to_balance(std::ssize(wholes), threads);
  Tasks tasks;
  tasks.reserve(wholes.size());
  for (const AttentionTask& task : wholes) {
    const int64_t rows = task.rows.size();
    const int64_t least =
        std::max(ceil_div(rows, kHeldRows), std::min(to_balance, rows / kLeastRows));
    const int64_t even = ceil_div(least, to_occupy) * to_occupy;
    append_pieces(task, std::min(rows, even), tasks);
  }
  return tasks;
}

Tasks cut_by_keys(const Tasks& wholes) {
  static_assert(kKeysPerTask % kKeyAlignment == 0);
  Tasks tasks;
  for (AttentionTask task : wholes) {
    const int64_t keys = task.keys.size();
    task.owns_rows = false;
    for (int64_t key = 0; key < keys; key += kKeysPerTask) {
      task.keys = {key, std::min(keys, key + kKeysPerTask)};
      tasks.push_back(task);
    }
  }
  return tasks;
}

// The longest that a thread would work, over the average.
double imbalance_of(const Tasks& tasks, int64_t threads) {
  std::vector<double> loads(threads);
  for (const AttentionTask& task : tasks) {
    *std::ranges::min_element(loads) += cost_of(task);
  }
  return std::ranges::max(loads) * static_cast<double>(threads) / cost_of(tasks);
}

// Tasks differ in cost, so each thread takes the next few when it is free. No two write the same
// place.
template <class Run>
void run_all(const Tasks& tasks, int64_t threads, const Cores& cores, const Run& run) {
  const size_t few = 1 + tasks.size() / (threads * kTurnsPerThread);
  std::atomic<size_t> next = 0;
  cores.for_each(std::min(threads, std::ssize(tasks)), [&](int64_t) {
    for (size_t first = next.fetch_add(few); first < tasks.size(); first = next.fetch_add(few)) {
      for (size_t index = first; index < std::min(first + few, tasks.size()); ++index) {
        run(index);
      }
    }
  });
}

// For a few rows over many keys, where dividing the rows would have every thread read every key.
void attend_by_keys(const Attention& attention, const Tasks& wholes, int64_t rows, int64_t threads,
                    const Cores& cores) {
  const int64_t pieces = ceil_div(threads, std::ssize(wholes));
  Tasks tasks;
  for (AttentionTask task : wholes) {
    const int64_t keys = task.keys.size();
    const int64_t step = ceil_div(keys + 1, pieces * kKeyAlignment) * kKeyAlignment;
    for (int64_t piece = 0; piece < pieces; ++piece) {
      task.keys = {piece * step, std::clamp(keys, piece * step, (piece + 1) * step)};
      tasks.push_back(task);
    }
  }
  const int64_t stride = rows * floats_per_partial_row(attention);
  const Scratch partials = Scratch::of_floats(std::ssize(tasks) * stride);
  run_all(tasks, threads, cores, [&](size_t index) {
    cores.isa->kernels.run_forward(attention, tasks[index], partials.floats() + index * stride);
  });
  const float* next = partials.floats();
  for (const AttentionTask& whole : wholes) {
    cores.isa->kernels.merge_forward(attention, whole, next, pieces, stride);
    next += pieces * stride;
  }
}

// A key's gradient is a sum over rows, and a row's a sum over keys, so threads cannot simply divide
// the pairs.
class BackwardPass {
 public:
  BackwardPass(const Attention& attention, const AttentionGradients& gradients, const Cores& cores)
      : attention_(attention),
        gradients_(gradients),
        cores_(cores),
        wholes_(whole_tasks(attention)),
        threads_(threads_for(attention, wholes_, cores)) {}

  void run() const {
    int64_t longest = 0;
    int64_t all_keys = 0;
    int64_t all_rows = 0;
    for (const AttentionTask& task : wholes_) {
      longest = std::max(longest, task.keys.size());
      all_keys += task.keys.size();
      all_rows += task.rows.size();
    }
    const int64_t count = std::ssize(wholes_);
    const int64_t most_keys = kMostSumFloats / std::max<int64_t>(1, floats_per_key(attention_));
    const int64_t pieces =
        count == 0 ? 1
                   : std::min(pieces_to_balance(count, threads_), all_rows / count / kLeastRows);
    const double imbalance = count == 0 ? 1 : imbalance_of(wholes_, threads_);
    if (imbalance > kMostImbalance && pieces > 1 && pieces * all_keys <= most_keys) {
      run_in_shares(pieces, all_keys);
    } else if (imbalance > kCostOfTwoCuts || std::min(threads_, count) * longest > most_keys) {
      run_cut_twice();
    } else {
      run(wholes_);
    }
  }

 private:
  // Each piece of a task's rows has sums of its own for all the keys, which are added at the end.
  void run_in_shares(int64_t pieces, int64_t all_keys) const {
    const int64_t width = floats_per_key(attention_);
    const int64_t stride = all_keys * width;
    const Scratch sums = Scratch::of_floats(pieces * stride);
    Tasks wholes = wholes_;
    Tasks tasks;
    float* next = sums.floats();
    for (AttentionTask& whole : wholes) {
      whole.key_sums = next;
      next += whole.keys.size() * width;
      append_pieces(whole, pieces, tasks);
    }
    for (int64_t index = 0; index < std::ssize(tasks); ++index) {
      tasks[index].key_sums += index % pieces * stride;
    }
    run(tasks);

    const Tasks totals = cut_by_keys(wholes);
    run_all(totals, threads_, cores_, [&](size_t index) {
      AttentionTask task = totals[index];
      task.key_sums += task.keys.begin * width;
      cores_.isa->kernels.write_key_gradients(attention_, gradients_, task, pieces, stride);
    });
  }

  // Once by rows and once by keys, so that no thread holds the sums of a whole sequence.
  void run_cut_twice() const {
    Tasks tasks = cut_by_rows(wholes_, threads_);
    std::ranges::copy(cut_by_keys(wholes_), std::back_inserter(tasks));
    run(tasks);
  }

  void run(const Tasks& tasks) const {
    const bool with_sinks = gradients_.sinks != nullptr && !tasks.empty();
    const int64_t group = with_sinks ? attention_.heads / attention_.key_heads : 0;
    std::vector<double> sink_sums(tasks.size() * group);
    run_all(tasks, threads_, cores_, [&](size_t index) {
      cores_.isa->kernels.run_backward(attention_, gradients_, tasks[index],
                                       sink_sums.data() + index * group);
    });
    if (gradients_.sinks != nullptr) {
      std::vector<double> totals(attention_.heads);
      for (int64_t at = 0; at < std::ssize(sink_sums); ++at) {
        totals[tasks[at / group].key_head * group + at % group] += sink_sums[at];
      }
      std::ranges::transform(totals, gradients_.sinks,
                             [](double total) { return static_cast<float>(total); });
    }
  }

  const Attention& attention_;
  const AttentionGradients& gradients_;
  const Cores& cores_;
  const Tasks wholes_;
  const int64_t threads_;
};

}  // namespace

void attend(const Attention& attention, const Cores& cores) {
  const Tasks wholes = whole_tasks(attention);
  if (wholes.empty()) {
    return;
  }
  const int64_t threads = threads_for(attention, wholes, cores);
  int64_t rows = 0;
  int64_t keys = 0;
  for (const AttentionTask& task : wholes) {
    rows = std::max(rows, task.rows.size());
    keys = std::max(keys, task.keys.size());
  }
  if (std::ssize(wholes) < threads && rows > 0 && rows < kLeastRows &&
      keys > rows + kKeyAlignment) {
    attend_by_keys(attention, wholes, rows, threads, cores);
    return;
  }
  const Tasks tasks = cut_by_rows(wholes, threads);
  run_all(tasks, threads, cores,
          [&](size_t index) { cores.isa->kernels.run_forward(attention, tasks[index], nullptr); });
}

void attend_backward(const Attention& attention, const AttentionGradients& gradients,
                     const Cores& cores) {
  BackwardPass(attention, gradients, cores).run();
}

}  // namespace softnpu::kernels
