// What kernels::copy passes to its vector loops. Each loop runs one block on the calling thread.
#pragma once

#include <cstddef>

#include "layout/box.h"

namespace softnpu::kernels {

// A layout::Box at its addresses, as plain data. See Note [No shared code in wide objects].
struct CopyLoops {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  int64_t run = 0;  // 0 if there is nothing to do
  const layout::Axis* axes = nullptr;
  int rank = 0;
  int64_t padded_row = 0;
  const std::byte* readable_end = nullptr;  // a vector load may run over, up to here
};

// Note [The stage]: a block is cut into patches of a few kilobytes. Each is gathered in a buffer
// that stays in the first-level cache, laid out as its destination is, and then written out in
// whole cache lines, whatever the shape of the gather.
inline constexpr int64_t kMaxPatchBytes = 8192;
inline constexpr int64_t kShortestStreamedRun = 128;

struct Staging {
  const int64_t* patch;  // the size of a patch along each axis
  bool streams;          // past the cache; finish_streaming() must follow on this thread
};

}  // namespace softnpu::kernels
