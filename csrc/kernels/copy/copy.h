#pragma once

#include <cstddef>

#include "kernels/cores.h"
#include "layout/plan.h"

namespace softnpu::kernels {

// A result this large would not stay in the cache, so writing past the cache saves reading it.
inline constexpr int64_t kStreamedBytes = int64_t{12} << 20;

// Runs a plan. `to` and `from` are the starts of the two physical buffers.
void copy(const layout::CopyPlan& plan, std::byte* to, const std::byte* from, const Cores& cores,
          int64_t streamed_bytes = kStreamedBytes);

}  // namespace softnpu::kernels
