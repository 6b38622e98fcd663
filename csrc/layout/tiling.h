// A tiled format applied to the sizes of one buffer.
#pragma once

#include "base/short_list.h"
#include "layout/format.h"

namespace softnpu::layout {

// Index i of this logical axis lies at byte (i / tile) * tile_stride + (i % tile) * inner_stride.
struct TiledAxis {
  int64_t size;
  int64_t tile;  // 1 if the format does not split this axis
  int64_t tile_stride;
  int64_t inner_stride;

  int64_t tiles() const { return size / tile + (size % tile == 0 ? 0 : 1); }
};

using Tiling = ShortList<TiledAxis, 5>;

// The logical axes of a tiled buffer, outermost first. Throws as storage_sizes does.
Tiling tiling_of(const Buffer& buffer);

}  // namespace softnpu::layout
