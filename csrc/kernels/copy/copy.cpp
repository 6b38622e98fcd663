#include "kernels/copy/copy.h"

#include <array>
#include <cstring>
#include <utility>

#include "kernels/copy/loops.h"
#include "kernels/table.h"
#include "layout/blocks.h"

namespace softnpu::kernels {
namespace {

using layout::Axis;
using layout::Box;

constexpr int64_t kKiB = 1024;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kPage = 4 * kKiB;
constexpr int64_t kBytesPerThread = 128 * kKiB;
// Runs this long are written in whole cache lines without the staging buffer.
constexpr int64_t kLongRun = kKiB;

// Memory is slow to read in short stretches, but takes whole lines in any order. Only where
// stretches end inside a line must the written ones be long too.
constexpr layout::BlockShape kCachedBlock = {16 * kKiB, 128, 2 * kKiB};
constexpr layout::BlockShape kAlignedBlock = {64 * kKiB, 256, 2 * kKiB};
constexpr layout::BlockShape kUnalignedBlock = {128 * kKiB, 2 * kKiB, 2 * kKiB};
constexpr layout::BlockShape kPatch = {kMaxPatchBytes, 256, kCacheLine};

struct Buffers {
  std::byte* to;
  const std::byte* from;
  const std::byte* readable_end = nullptr;

  CopyLoops loops(const Box& box) const {
    return {to + box.to,     from + box.from, box.run,     box.axes.begin(),
            box.axes.size(), box.padded_row,  readable_end};
  }

  Buffers reading(const Box& box) const {
    int64_t end = box.from + box.run;
    for (const Axis& axis : box.axes) {
      end += (axis.size - 1) * axis.from;
    }
    return {to, from, from + end};
  }
};

// Gives each thread one range of [0, count).
template <class Body>
void share_out(const Cores& cores, int64_t bytes, int64_t count, const Body& body) {
  const int64_t parts =
      std::clamp<int64_t>(std::min(bytes / kBytesPerThread, count), 1, cores.threads);
  cores.for_each(parts,
                 [&](int64_t part) { body(count * part / parts, count * (part + 1) / parts); });
}

// Calls `copy_block` with each block, and with the source that the same thread will read next.
template <class CopyBlock>
void for_each_block(const Box& box, const layout::Blocks& blocks, const Buffers& buffers,
                    const Cores& cores, const CopyBlock& copy_block) {
  share_out(cores, box.bytes(), blocks.count(), [&](int64_t first, int64_t last) {
    Box block = blocks.at(first);
    for (int64_t index = first; index < last; ++index) {
      const Box next = index + 1 < last ? blocks.at(index + 1) : Box();
      const Box ahead = source_stretches(next);
      copy_block(buffers.loops(block), buffers.loops(ahead));
      block = next;
    }
    cores.isa->kernels.finish_streaming();
  });
}

void copy_through_stage(const Box& box, const Buffers& buffers, bool streams, const Cores& cores) {
  const bool aligned =
      reinterpret_cast<uintptr_t>(buffers.to + box.to) % kCacheLine == 0 &&
      std::ranges::all_of(box.axes, [](const Axis& axis) {
        return axis.to < kAlignedBlock.written_together || axis.to % kCacheLine == 0;
      });
  const layout::Blocks blocks(box, aligned ? kAlignedBlock : kUnalignedBlock);
  const Box largest = blocks.at(0);
  const layout::Blocks patches(largest, kPatch);
  const Staging staging = {patches.extents(), streams};
  for_each_block(box, blocks, buffers, cores, [&](const CopyLoops& block, const CopyLoops& ahead) {
    cores.isa->kernels.stage_block(block, staging, ahead);
  });
}

void copy_directly(const Box& box, const Buffers& buffers, bool streams, const Cores& cores) {
  const layout::Blocks blocks(box, streams ? kAlignedBlock : kCachedBlock);
  for_each_block(box, blocks, buffers, cores, [&](const CopyLoops& block, const CopyLoops& ahead) {
    if (streams) {
      cores.isa->kernels.stream_block(block, ahead);
    } else {
      cores.isa->kernels.move_block(block);
    }
  });
}

bool has_long_stretches(const Box& box) {
  int64_t span = box.run;
  for (const Axis& axis : box.axes) {
    span *= axis.to == span ? axis.size : 1;
  }
  return span >= kShortestStreamedRun;
}

// A box as the whole pages of its runs, and what is left of them. Either may have no run.
std::array<Box, 2> split_into_pages(const Box& box, int64_t source_step) {
  const int64_t count = box.run / kPage;
  std::array<Box, 2> parts = {box, box};
  auto& [pages, rest] = parts;
  pages.run = count > 0 ? kPage : 0;
  pages.axes.push_back({count, kPage, source_step});
  std::rotate(pages.axes.begin(), pages.axes.end() - 1, pages.axes.end());
  rest.run = box.run % kPage;
  rest.to += count * kPage;
  rest.from += count * source_step;
  return parts;
}

void copy_box(const Box& box, Buffers buffers, bool streams, const Cores& cores) {
  if (box.run == 0) {
    return;
  }
  buffers = buffers.reading(box);
  if (box.run > (streams ? kAlignedBlock.bytes : kBytesPerThread)) {  // too long for one block
    for (const Box& part : split_into_pages(box, kPage)) {
      copy_box(part, buffers, streams, cores);
    }
  } else if (box.padded_row == 0 && box.bytes() <= kCachedBlock.bytes) {
    cores.isa->kernels.move_block(buffers.loops(box));
  } else if (box.padded_row > 0 || (streams && box.run < kLongRun && has_long_stretches(box))) {
    copy_through_stage(box, buffers, streams, cores);
  } else {
    copy_directly(box, buffers, streams && box.run >= kLongRun, cores);
  }
}

// Zeroing is a copy that broadcasts a page of zeroes.
void zero_box(Box box, std::byte* to, bool streams, const Cores& cores) {
  static constexpr std::array<std::byte, kPage> kZeroes = {};
  box.from = 0;
  for (Axis& axis : box.axes) {
    axis.from = 0;
  }
  for (const Box& part : split_into_pages(box, 0)) {
    copy_box(part, {to, kZeroes.data()}, streams, cores);
  }
}

}  // namespace

void copy(const layout::CopyPlan& plan, std::byte* to, const std::byte* from, const Cores& cores,
          int64_t streamed_bytes) {
  const Box& whole = plan.logical;
  const bool streams = whole.bytes() >= streamed_bytes;
  if (!plan.is_one_box()) {
    for_each_zeroed_box(plan, [&](const Box& box) { zero_box(box, to, streams, cores); });
    for_each_copied_box(plan, [&](const Box& box) { copy_box(box, {to, from}, streams, cores); });
  } else if (!whole.axes.empty() || whole.run > kBytesPerThread) {
    copy_box(whole, {to, from}, streams, cores);
  } else if (whole.run > 0) {
    std::memmove(to + whole.to, from + whole.from, whole.run);
  }
}

}  // namespace softnpu::kernels
