// Memory that will be read or written next. The micro-kernel fetches it into the cache while it
// multiplies.
#pragma once

#include "kernels/gemm/matrix.h"
#include "kernels/simd/vec.h"

namespace softnpu::kernels::SOFTNPU_ISA {

class Ahead {
 public:
  struct Run {
    const std::byte* at;
    const std::byte* end;
  };

  // The latest block is fetched first. What does not fit is left to the hardware.
  void add(const Matrix& matrix, const Submatrix& block) {
    if (block.rows <= 0 || block.columns <= 0) {
      return;
    }
    if (matrix.columns.stride != 1) {
      if (matrix.rows.stride == 1) {
        add(matrix.transposed(), block.transposed());
      }
      return;
    }
    const int64_t item = size_of(matrix.type);
    for (int64_t column = 0; column < block.columns;) {
      const int64_t width = matrix.columns.run(block.column + column, block.columns - column);
      const auto* first = static_cast<const std::byte*>(matrix.data) +
                          matrix.columns.offset(block.column + column) * item;
      const int64_t together =
          matrix.rows.stride == width && matrix.rows.tile == 0 ? block.rows : 1;
      for (int64_t row = block.rows - together; row >= 0 && count_ < kMostRuns; row -= together) {
        const std::byte* at = first + matrix.rows.offset(block.row + row) * item;
        runs_[count_++] = {at - reinterpret_cast<uintptr_t>(at) % kLine,
                           at + together * width * item};
      }
      column += width;
    }
  }

  void clear() { count_ = 0; }

  // Fetches two lines of `run`, which the caller keeps in registers, or moves it on to the next.
  SOFTNPU_INLINE void fetch(Run& run) {
    if (run.at < run.end) {
      __builtin_prefetch(run.at, 0, 2);
      __builtin_prefetch(run.at + kLine, 0, 2);
      run.at += 2 * kLine;
    }
    if (run.at >= run.end && count_ > 0) {
      run = runs_[--count_];
    }
  }

  Run current = {};

 private:
  static constexpr int64_t kLine = 64;
  static constexpr int64_t kMostRuns = 1024;

  int64_t count_ = 0;
  Run runs_[kMostRuns];
};

}  // namespace softnpu::kernels::SOFTNPU_ISA
