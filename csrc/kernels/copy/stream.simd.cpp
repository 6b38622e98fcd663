// Copies that write whole cache lines. See Note [The stage].
#include "base/rounding.h"
#include "kernels/copy/loops.h"
#include "kernels/copy/walk.simd.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

using namespace bytes;
using layout::Axis;
using layout::kMaxAxes;

int64_t past_line(const std::byte* address) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % kCacheLine);
}

// Streams the whole lines of a run of at least two, and stores its ends in the usual way. A run
// that `continues` another finds that one's tail before its own source, and one that is
// `continued` leaves its tail unwritten.
[[gnu::always_inline]] inline void stream_run(std::byte* to, const std::byte* from, int64_t run,
                                              bool continues, bool continued,
                                              Prefetcher& prefetcher) {
  constexpr int64_t kStep = int64_t{4} * kCacheLine;
  int64_t done = -past_line(to);
  if (done < 0 && !continues) {
    done += kCacheLine;
    move_short(to, from, done);
  }
  for (; done + kStep <= run; done += kStep) {
    for (int64_t i = 0; i < kStep; i += kCacheLine) {
      stream_line(to + done + i, from + done + i);
    }
    prefetcher.moved(kStep);
  }
  for (; done + kCacheLine <= run; done += kCacheLine) {
    stream_line(to + done, from + done);
    prefetcher.moved(kCacheLine);
  }
  if (done < run && !continued) {
    move_short(to + done, from + done, run - done);
  }
}

class Stage {
 public:
  Stage(const CopyLoops& block, const Staging& staging, const CopyLoops& ahead)
      : block_(block), prefetcher_(ahead, 2) {
    int64_t span = block.run;
    for (int i = 0; i < block.rank; ++i) {
      const Axis& axis = block.axes[i];
      patch_[i] = staging.patch[i] < axis.size ? staging.patch[i] : axis.size;
      patches_[i] = {(axis.size + patch_[i] - 1) / patch_[i], axis.to * patch_[i],
                     axis.from * patch_[i]};
      span = axis.to < block.padded_row ? span : padded(span);
      if (joined_ == i && axis.to == span && (i == 0 || patches_[i - 1].size == 1)) {
        ++joined_;
      } else if (joined_ == i && span >= kShortestStreamedRun) {
        span = round_up(span + kGap, kCacheLine);
      }
      strides_[i] = span;
      span *= patch_[i];
    }
    streams_ = staging.streams && run_of(patch_) >= kShortestStreamedRun;
    if (block.padded_row > 0) {
      std::memset(room(), 0, padded(span));
    }
  }

  void copy_patches() {
    Odometer at(patches_, block_.rank);
    do {
      int64_t sizes[kMaxAxes];
      for (int i = 0; i < block_.rank; ++i) {
        const int64_t left = block_.axes[i].size - at.index(i) * patch_[i];
        sizes[i] = left < patch_[i] ? left : patch_[i];
      }
      // Patches follow each other along the last axis that is joined into the run.
      const int64_t position = joined_ > 0 ? at.index(joined_ - 1) : 0;
      const bool continued = joined_ > 0 && position + 1 < patches_[joined_ - 1].size;
      std::byte* to = block_.to + at.to;
      if (streams_ && (position == 0 || !continued)) {
        fetch_ends(to, sizes, position > 0, continued);
      }
      fill(block_.from + at.from, sizes);
      drain(to, sizes, position > 0, continued);
    } while (at.advance());
    prefetcher_.finish();
  }

 private:
  // Between runs: room for what spills from one, and for the tail that is carried into the next.
  static constexpr int64_t kGap = kLane + kCacheLine;

  std::byte* room() { return bytes_ + kCacheLine; }

  int64_t padded(int64_t bytes) const {
    return bytes < block_.padded_row ? block_.padded_row : bytes;
  }

  int64_t run_of(const int64_t* sizes) const {
    return padded(joined_ == 0 ? block_.run : strides_[joined_ - 1] * sizes[joined_ - 1]);
  }

  // From the stage to the destination.
  CopyLoops runs_of(std::byte* to, const int64_t* sizes, Axis* axes) {
    CopyLoops loops = {to, room(), run_of(sizes), axes};
    for (int i = joined_; i < block_.rank; ++i) {
      if (sizes[i] > 1) {
        axes[loops.rank++] = {sizes[i], block_.axes[i].to, strides_[i]};
      }
    }
    return loops;
  }

  // An ordinary store that misses the cache holds up all the stores behind it.
  void fetch_ends(std::byte* to, const int64_t* sizes, bool continues, bool continued) {
    Axis axes[kMaxAxes];
    const CopyLoops runs = runs_of(to, sizes, axes);
    int64_t offsets = past_line(to) | runs.run;
    for (int i = 0; i < runs.rank; ++i) {
      offsets |= axes[i].to;
    }
    if (offsets % kCacheLine == 0) {
      return;
    }
    Odometer at(axes, runs.rank);
    do {
      if (!continues && past_line(to + at.to) != 0) {
        __builtin_prefetch(to + at.to, 1);
      }
      if (!continued && past_line(to + at.to + runs.run) != 0) {
        __builtin_prefetch(to + at.to + runs.run, 1);
      }
    } while (at.advance());
  }

  void fill(const std::byte* from, const int64_t* sizes) {
    Axis axes[kMaxAxes];
    CopyLoops loops = {room(), from, block_.run, axes, 0, block_.padded_row, block_.readable_end};
    for (int i = 0; i < block_.rank; ++i) {
      if (sizes[i] > 1) {
        axes[loops.rank++] = {sizes[i], strides_[i], block_.axes[i].from};
      }
    }
    rearrange(loops, /*into_stage=*/true, prefetcher_);
  }

  void drain(std::byte* to, const int64_t* sizes, bool continues, bool continued) {
    Axis axes[kMaxAxes];
    const CopyLoops runs = runs_of(to, sizes, axes);
    if (!streams_) {
      rearrange(runs, /*into_stage=*/false, prefetcher_);
      return;
    }
    Odometer at(axes, runs.rank);
    do {
      std::byte* from = room() + at.from;
      stream_run(to + at.to, from, runs.run, continues, continued, prefetcher_);
      if (continued && past_line(to + at.to + runs.run) != 0) {
        move<kCacheLine>(from - kCacheLine, from + runs.run - kCacheLine);
      }
    } while (at.advance());
  }

  // The gaps at most double a patch.
  alignas(kCacheLine) std::byte bytes_[2 * kMaxPatchBytes + int64_t{4} * kCacheLine];
  const CopyLoops& block_;
  Prefetcher prefetcher_;
  bool streams_;
  int joined_ = 0;  // leading axes that lie together in the destination
  int64_t patch_[kMaxAxes];
  int64_t strides_[kMaxAxes];
  Axis patches_[kMaxAxes];
};

}  // namespace

void stage_block(const CopyLoops& block, const Staging& staging, const CopyLoops& ahead) {
  Stage(block, staging, ahead).copy_patches();
}

void stream_block(const CopyLoops& block, const CopyLoops& ahead) {
  Prefetcher prefetcher(ahead, 1);
  Odometer at(block.axes, block.rank);
  do {
    stream_run(block.to + at.to, block.from + at.from, block.run, false, false, prefetcher);
  } while (at.advance());
  prefetcher.finish();
}

void finish_streaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
