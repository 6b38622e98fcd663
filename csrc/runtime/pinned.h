// Pinned host memory. No page is really locked: what matters is that PyTorch can tell it apart,
// and that it is cached and counted as on the card.
#pragma once

#include <c10/core/Allocator.h>

#include <span>

namespace softnpu::runtime {

// An at::HostAllocator.
c10::Allocator* pinned_allocator();

// The block that `data` lies in; empty if it is not pinned.
std::span<const std::byte> pinned_block(const void* data);

inline bool is_pinned(const void* data) { return !pinned_block(data).empty(); }

}  // namespace softnpu::runtime
