// Iteration and prefetching over the addresses of a block.
#pragma once

#include "kernels/copy/loops.h"
#include "kernels/copy/vectors.simd.h"

namespace softnpu::kernels::SOFTNPU_ISA::bytes {

// Visits the indices of some axes, the first of them fastest.
class Odometer {
 public:
  Odometer(const layout::Axis* axes, int rank) : axes_(axes), rank_(rank) {
    for (int i = 0; i < rank; ++i) {
      indices_[i] = 0;
      asm("");  // or the loop becomes a call to memset, which costs more
    }
  }

  int64_t index(int axis) const { return indices_[axis]; }

  // False after the last index.
  [[gnu::always_inline]] bool advance() {
    for (int i = 0; i < rank_; ++i) {
      const layout::Axis& axis = axes_[i];
      if (++indices_[i] < axis.size) {
        to += axis.to;
        from += axis.from;
        return true;
      }
      indices_[i] = 0;
      to -= (axis.size - 1) * axis.to;
      from -= (axis.size - 1) * axis.from;
    }
    return false;
  }

  int64_t to = 0;
  int64_t from = 0;

 private:
  const layout::Axis* axes_;
  int rank_;
  int64_t indices_[layout::kMaxAxes];
};

// Fetches the next block's source while the current one moves, and at its pace. It interleaves four
// runs, which memory serves 1.5 times as fast as one run after another.
class Prefetcher {
 public:
  // The current block passes over each of its bytes `passes` times.
  Prefetcher(const CopyLoops& ahead, int passes)
      : ahead_(ahead),
        runs_(ahead.axes, ahead.rank),
        has_more_(ahead.run > 0),
        bytes_per_line_(int64_t{passes} * kCacheLine),
        behind_(has_more_ ? 0 : kNever) {}

  [[gnu::always_inline]] void moved(int64_t bytes) {
    behind_ += bytes;
    if (behind_ >= kBurst) {
      catch_up();
    }
  }

  void finish() {
    behind_ = -kNever;
    catch_up();
  }

 private:
  static constexpr int64_t kBurst = 1024;
  static constexpr int64_t kNever = INT64_MIN / 2;

  [[gnu::noinline]] void catch_up() {
    for (; behind_ > 0; behind_ -= count_ * bytes_per_line_, done_ += kCacheLine) {
      if (done_ >= end_ && !start_group()) {
        behind_ = kNever;
        return;
      }
      const int64_t at = done_ < ahead_.run ? done_ : ahead_.run - 1;
      for (const std::byte* run : group_) {
        __builtin_prefetch(run + at, 0, 2);
      }
    }
  }

  bool start_group() {
    count_ = 0;
    uintptr_t starts = 0;
    for (const std::byte*& run : group_) {
      run = has_more_ ? ahead_.from + runs_.from : group_[0];
      starts |= reinterpret_cast<uintptr_t>(run);
      count_ += has_more_ ? 1 : 0;
      has_more_ = has_more_ && runs_.advance();
    }
    done_ = 0;
    end_ = ahead_.run + (starts % kCacheLine == 0 ? 0 : kCacheLine - 1);
    return count_ > 0;
  }

  const CopyLoops ahead_;
  Odometer runs_;
  bool has_more_;
  int64_t bytes_per_line_;
  int64_t behind_;
  const std::byte* group_[4] = {};
  int64_t count_ = 0;
  int64_t done_ = 0;
  int64_t end_ = 0;
};

// Moves a block with ordinary stores. Into a stage, zeroes may spill up to a lane past an element:
// they land on padding, or later writes replace them.
void rearrange(const CopyLoops& block, bool into_stage, Prefetcher& prefetcher);

}  // namespace softnpu::kernels::SOFTNPU_ISA::bytes
