#include "base/rounding.h"
#include "kernels/copy/loops.h"
#include "kernels/copy/vectors.simd.h"
#include "kernels/copy/walk.simd.h"
#include "kernels/table.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

using namespace bytes;
using layout::Axis;

// A block as planes of two inner axes.
struct Planes {
  const CopyLoops& block;
  Prefetcher& prefetcher;
  Axis rows = {1, 0, 0};          // innermost in the destination
  Axis columns = {1, 0, 0};       // innermost in the source, of the others
  bool columns_come_next = true;  // in the destination
  Axis outer[layout::kMaxAxes];
  int outer_rank = 0;

  Planes(const CopyLoops& loops, Prefetcher& ahead) : block(loops), prefetcher(ahead) {
    int nearest = 1;
    for (int i = 2; i < block.rank; ++i) {
      if (block.axes[i].from != 0 && block.axes[i].from < block.axes[nearest].from) {
        nearest = i;
      }
    }
    columns_come_next = nearest == 1;
    for (int i = 0; i < block.rank; ++i) {
      if (i == 0) {
        rows = block.axes[i];
      } else if (i == nearest) {
        columns = block.axes[i];
      } else {
        outer[outer_rank++] = block.axes[i];
      }
    }
    if (outer_rank == 0) {
      outer[outer_rank++] = {1, 0, 0};
    }
  }

  template <class Body>
  [[gnu::always_inline]] void for_each(const Body& body) const {
    const Axis first = outer[0];
    Odometer at(outer + 1, outer_rank - 1);
    do {
      std::byte* to = block.to + at.to;
      const std::byte* from = block.from + at.from;
      for (int64_t i = first.size; i > 0; --i, to += first.to, from += first.from) {
        body(to, from);
      }
    } while (at.advance());
  }
};

template <class Move>
[[gnu::noinline]] void move_each(const Planes& planes, Move move_one) {
  // The longer axis goes inside when the other is too short to pay for its loop.
  const bool swaps = planes.rows.size < 4 && planes.columns.size > planes.rows.size;
  const Axis inner = swaps ? planes.columns : planes.rows;
  const Axis outer = swaps ? planes.rows : planes.columns;
  const int64_t bytes = inner.size * planes.block.run;
  Prefetcher& prefetcher = planes.prefetcher;
  planes.for_each([&](std::byte* to, const std::byte* from) {
    for (int64_t i = outer.size; i > 0; --i, to += outer.to, from += outer.from) {
      std::byte* out = to;
      const std::byte* in = from;
#pragma GCC unroll 4
      for (int64_t j = inner.size; j > 0; --j, out += inner.to, in += inner.from) {
        move_one(out, in);
      }
      prefetcher.moved(bytes);
    }
  });
}

// Picks the widest move that fits the run. The last move of a run may overlap the one before.
template <int kBytes>
void move_runs(const Planes& planes) {
  const int64_t last = planes.block.run - kBytes;
  if (last == 0) {
    move_each(planes, [](std::byte* to, const std::byte* from) { move<kBytes>(to, from); });
  } else if constexpr (kBytes > 1) {
    if (last < 0) {
      move_runs<kBytes / 2>(planes);
      return;
    }
    move_each(planes, [last](std::byte* to, const std::byte* from) {
      move<kBytes>(to, from);
      for (int64_t i = kBytes; kBytes == kCacheLine && i < last; i += kBytes) {
        move<kBytes>(to + i, from + i);
      }
      move<kBytes>(to + last, from + last);
    });
  }
}

// In all that follows, items are contiguous along the rows in the destination, and along the
// columns in the source.

// A few channels, such as an image's. The compiler finds the shuffles for a constant count.
template <class Item, int kRows>
[[gnu::noinline]] void weave(const Planes& planes) {
  constexpr int64_t kItem = sizeof(Item);
  const Axis columns = planes.columns;
  const int64_t stride = planes.rows.from;
  planes.for_each([&](std::byte* __restrict to, const std::byte* __restrict from) {
    for (int64_t column = 0; column < columns.size; ++column) {
      for (int row = 0; row < kRows; ++row) {
        store(to + (column * kRows + row) * kItem,
              load<Item>(from + row * stride + column * kItem));
      }
    }
  });
}

template <class Item, int kColumns>
[[gnu::noinline]] void unweave(const Planes& planes) {
  constexpr int64_t kItem = sizeof(Item);
  const Axis rows = planes.rows;
  const int64_t stride = planes.columns.to;
  planes.for_each([&](std::byte* __restrict to, const std::byte* __restrict from) {
    for (int64_t row = 0; row < rows.size; ++row) {
      for (int column = 0; column < kColumns; ++column) {
        store(to + column * stride + row * kItem,
              load<Item>(from + (row * kColumns + column) * kItem));
      }
    }
  });
}

// A tile is squares of one lane's width: kDown of them along the rows, or kAcross along the
// columns. The last tile of a side overlaps the one before. If the rows are fewer than a square's,
// the missing ones are zeroes; if the columns are, the extra ones are read and dropped.
template <class Item, int kDown, int kAcross, bool kAllRows, bool kAllColumns>
[[gnu::noinline]] void transpose_tiles(const Planes& planes) {
  using Items = Vector<Item, kLane * kDown * kAcross>;
  constexpr int64_t kItem = sizeof(Item);
  constexpr int kSide = kLane / kItem;
  constexpr int64_t kHeight = int64_t{kSide} * kDown;
  constexpr int64_t kWidth = int64_t{kSide} * kAcross;
  const Axis rows = planes.rows;
  const Axis columns = planes.columns;
  const int64_t last_row = kAllRows ? rows.size - kHeight : 0;
  const int64_t last_column = kAllColumns ? columns.size - kWidth : 0;
  const int64_t bytes = rows.size * columns.size * kItem / ceil_div(rows.size, kHeight);
  Prefetcher& prefetcher = planes.prefetcher;
  planes.for_each([&](std::byte* to, const std::byte* from) {
    for (int64_t row = 0; row < rows.size; row += kHeight) {
      row = row < last_row ? row : last_row;
      for (int64_t column = 0; column < columns.size; column += kWidth) {
        column = column < last_column ? column : last_column;
        const std::byte* in = from + row * rows.from + column * kItem;
        std::byte* out = to + column * columns.to + row * kItem;
        Items tile[kSide];
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i, in += rows.from) {
          if constexpr (kDown > 1) {
            tile[i] = load_lanes<Item, kDown>(in, kSide * rows.from);
          } else {
            tile[i] = kAllRows || i < rows.size ? load<Items>(in) : Items{};
          }
        }
        transpose_lanes(tile);
#pragma GCC unroll 64
        for (int i = 0; i < kWidth; ++i, out += columns.to) {
          if constexpr (kAcross > 1) {
            store_lane(out, tile[i % kSide], i / kSide);
          } else if (kAllColumns || i < columns.size) {
            store(out, tile[i]);
          }
        }
      }
      prefetcher.moved(bytes);
    }
  });
}

// Uses the widest vector that one of the sides fills.
template <class Item, int kCount>
void transpose_with_lanes(const Planes& planes) {
  constexpr int64_t kSide = kLane / sizeof(Item);
  const int64_t rows = planes.rows.size;
  const int64_t columns = planes.columns.size;
  if (rows >= kSide * kCount) {
    columns >= kSide ? transpose_tiles<Item, kCount, 1, true, true>(planes)
                     : transpose_tiles<Item, kCount, 1, true, false>(planes);
  } else if (columns >= kSide * kCount) {
    rows >= kSide ? transpose_tiles<Item, 1, kCount, true, true>(planes)
                  : transpose_tiles<Item, 1, kCount, false, true>(planes);
  } else if constexpr (kCount > 1) {
    transpose_with_lanes<Item, kCount / 2>(planes);
  } else {
    move_runs<sizeof(Item)>(planes);
  }
}

bool can_read_past(const CopyLoops& block) {
  const std::byte* last = block.from;
  for (int i = 0; i < block.rank; ++i) {
    last += (block.axes[i].size - 1) * block.axes[i].from;
  }
  return block.readable_end - last >= kLane;
}

template <class Item>
void transpose(const Planes& planes, bool into_stage) {
  constexpr int64_t kItem = sizeof(Item);
  constexpr int64_t kSide = kLane / kItem;
  const int64_t rows = planes.rows.size;
  const int64_t columns = planes.columns.size;
  if constexpr (kSide > 2) {
    if (rows == 3 && planes.columns.to == rows * kItem) {
      return weave<Item, 3>(planes);
    }
    if (columns == 3 && planes.rows.from == columns * kItem) {
      return unweave<Item, 3>(planes);
    }
  }
  const bool may_spill =
      into_stage && (planes.columns_come_next || planes.block.padded_row >= kLane);
  if ((rows < kSide && !may_spill) || (columns < kSide && !can_read_past(planes.block))) {
    move_runs<kItem>(planes);
  } else {
    transpose_with_lanes<Item, kLanes>(planes);
  }
}

}  // namespace

void bytes::rearrange(const CopyLoops& block, bool into_stage, Prefetcher& prefetcher) {
  const Planes planes(block, prefetcher);
  switch (planes.rows.to == block.run && planes.columns.from == block.run ? block.run : 0) {
    case 1:
      return transpose<uint8_t>(planes, into_stage);
    case 2:
      return transpose<uint16_t>(planes, into_stage);
    case 4:
      return transpose<uint32_t>(planes, into_stage);
    case 8:
      return transpose<uint64_t>(planes, into_stage);
    default:
      return move_runs<kCacheLine>(planes);
  }
}

void move_block(const CopyLoops& block) {
  Prefetcher nothing_ahead({}, 1);
  rearrange(block, /*into_stage=*/false, nothing_ahead);
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
