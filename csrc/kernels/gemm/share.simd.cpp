#include "kernels/gemm/share.simd.h"

#include "kernels/gemm/result.simd.h"
#include "kernels/scratch.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// Costs, in the time of one multiply-add of the micro-kernel.
constexpr double kReadLeft = kLanes;
constexpr double kReadRight = 0.5 * kLanes;
constexpr double kPackRight = 2 * kLanes;
constexpr double kWriteSum = kLanes;
constexpr double kPassOnSum = 8 * kLanes;  // to the thread that adds up the layers of depth
// For each row of the result that threads cut between them.
constexpr double kCutRow = 128 * kLanes;
constexpr double kStartShare = 500 * kLanes;
constexpr double kWakeThreads = 12'000 * kLanes;

// Shares start on whole cache lines and FRACTAL_NZ tiles.
constexpr int64_t kColumnGrain = 16;
constexpr int64_t kDepthGrain = 32;
constexpr int64_t kMostPartialFloats = int64_t{4} << 20;

// The size of each share.
struct Split {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  bool threaded;
};

double cost_of_share(const Gemm& p, const Split& split) {
  const auto rows = static_cast<double>(split.rows);
  const auto columns = static_cast<double>(round_up(split.columns, kLanes));
  const auto depth = static_cast<double>(split.depth);
  const double read_right = p.rows <= 4 * kFewRows ? kReadRight : kPackRight;
  return depth * (rows * columns + kReadLeft * rows + read_right * columns) +
         rows * columns * (split.depth < p.depth ? kPassOnSum : kWriteSum) +
         (split.columns < p.columns ? kCutRow * rows : 0) + kStartShare;
}

Split cheapest_split(const Gemm& p, int64_t threads) {
  Split best{p.rows, p.columns, p.depth, false};
  double least = static_cast<double>(p.batch) * cost_of_share(p, best);
  if (threads == 1 || least < 2 * kWakeThreads) {
    return best;
  }
  const auto part = [](int64_t size, int64_t parts, int64_t grain) {
    return lesser(size, round_up(ceil_div(size, parts), grain));
  };
  const auto consider = [&](int64_t down, int64_t across, int64_t deep) {
    const Split split{part(p.rows, down, kTileRows), part(p.columns, across, kColumnGrain),
                      part(p.depth, deep, kDepthGrain), true};
    const int64_t shares = p.batch * ceil_div(p.rows, split.rows) *
                           ceil_div(p.columns, split.columns) * ceil_div(p.depth, split.depth);
    const double cost = static_cast<double>(ceil_div(shares, threads)) * cost_of_share(p, split) +
                        kWakeThreads * (deep > 1 ? 2 : 1);
    if (cost < least) {
      least = cost;
      best = split;
    }
  };
  const int64_t sums = p.batch * p.rows * round_up(p.columns, kLanes);
  for (int64_t down = 1; down <= threads; ++down) {
    for (int64_t across = 1; down * across <= threads; ++across) {
      consider(down, across, 1);
      const int64_t deep = lesser(threads / (down * across), kMostPartialFloats / sums);
      if (deep > 1) {
        consider(down, across, deep);
      }
    }
  }
  return best;
}

// Adds up the layers of partial sums in a fixed order, and writes them.
void finish_layers(const Gemm& p, float* partial, int64_t layers, int64_t stride,
                   const Cores& cores) {
  const int64_t lines = p.batch * p.rows;
  Cores team = cores;
  if (lines * stride < 8192) {
    team.threads = 1;
  }
  team.for_each(lines, [&](int64_t line) {
    float* sums = partial + line * stride;
    for (int64_t layer = 1; layer < layers; ++layer) {
      for (int64_t i = 0; i < p.columns; i += kLanes) {
        store(sums + i, load(sums + i) + load(sums + layer * lines * stride + i));
      }
    }
    write_result(p, line / p.rows, {line % p.rows, 0, 1, p.columns}, sums, stride);
  });
}

}  // namespace

void Share::deliver(const Gemm& problem, int64_t item, const Submatrix& part, const float* sums,
                    int64_t stride) const {
  if (partial == nullptr) {
    write_result(problem, item, part, sums, stride);
    return;
  }
  for (int64_t row = 0; row < part.rows; ++row) {
    convert(partial + (part.row + row) * partial_stride + part.column, sums + row * stride,
            round_up(part.columns, kLanes));
  }
}

void run(const Gemm& p, Method method, const Cores& cores) {
  const Split split = cheapest_split(p, cores.threads);
  const int64_t down = ceil_div(p.rows, split.rows);
  const int64_t across = ceil_div(p.columns, split.columns);
  const int64_t layers = ceil_div(p.depth, split.depth);
  if (down * across * layers == 1) {
    const int64_t runs = split.threaded ? lesser(cores.threads, p.batch) : 1;
    cores.for_each(runs, [&](int64_t index) {
      method(p, {p.batch * index / runs,
                 p.batch * (index + 1) / runs,
                 {0, 0, p.rows, p.columns},
                 0,
                 p.depth});
    });
    return;
  }
  const int64_t stride = round_up(p.columns, kLanes) + kLanes;
  const auto partial = Scratch::of_floats(layers == 1 ? 0 : layers * p.batch * p.rows * stride);
  cores.for_each(layers * p.batch * across * down, [&](int64_t index) {
    const int64_t row = index % down * split.rows;
    const int64_t column = index / down % across * split.columns;
    const int64_t matrix = index / (down * across);
    const int64_t k = matrix / p.batch * split.depth;
    const Submatrix block{row, column, lesser(split.rows, p.rows - row),
                          lesser(split.columns, p.columns - column)};
    const int64_t item = matrix % p.batch;
    method(p, {item, item + 1, block, k, lesser(split.depth, p.depth - k),
               layers == 1 ? nullptr : partial.floats() + matrix * p.rows * stride, stride});
  });
  if (layers > 1) {
    finish_layers(p, partial.floats(), layers, stride, cores);
  }
}

void multiply_once(const Gemm& problem, const Cores& cores) {
  const Gemm turned = problem.transposed();
  const bool streams = is_better_streamed(problem);
  if (is_better_streamed(turned) && (!streams || turned.rows < problem.rows)) {
    run(turned, multiply_streamed, cores);
  } else if (streams) {
    run(problem, multiply_streamed, cores);
  } else {
    const bool column_major = problem.out.rows.stride == 1 && problem.out.columns.stride != 1;
    // Columns come in whole vectors, so very few of them are better taken as rows.
    const bool narrow =
        2 * problem.columns <= kLanes && problem.rows > problem.columns && problem.depth > kLanes;
    run(column_major || narrow ? turned : problem, multiply_packed, cores);
  }
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
