// The planner and the copy kernels, against a statement of the answer byte by byte.
#include <algorithm>
#include <cstring>
#include <random>

#include "kernels/copy/copy.h"
#include "matchers.h"
#include "naive_layout.h"
#include "test_cores.h"

namespace softnpu::test {
namespace {

using layout::Buffer;
using layout::Format;
using layout::View;
using Bytes = std::vector<std::byte>;
using enum Format;

const std::vector<Format> kTiledFormats = {
    kNC1HWC0,        kFractalZ,       kNDHWC,         kFractalNZ,     kNDC1HWC0,     kFractalZ3D,
    kFractalNZC0_16, kFractalNZC0_32, kFractalNZC0_2, kFractalNZC0_4, kFractalNZC0_8};
const Sizes kItemSizes = {1, 2, 4, 8, 16};

struct Storage {
  Format format;
  Sizes sizes;
  int64_t item_size;
  int64_t c0 = 0;

  Buffer buffer() const { return {format, sizes, item_size, c0}; }
  int64_t logical_bytes() const { return numel(sizes) * item_size; }
  int64_t physical_bytes() const { return numel(storage_sizes(buffer())) * item_size; }
};

struct StridedView {
  Sizes sizes;
  Sizes strides;
  int64_t offset;
  int64_t item_size;

  View view() const { return {sizes, strides, offset, item_size}; }
  int64_t end() const { return logical_byte(view(), numel(sizes) - 1) + item_size; }
};

StridedView dense(const Sizes& sizes, int64_t item_size) {
  StridedView window = {sizes, sizes, 0, item_size};
  std::exclusive_scan(sizes.rbegin(), sizes.rend(), window.strides.rbegin(), int64_t{1},
                      std::multiplies<>());
  return window;
}

class Layouts {
 public:
  explicit Layouts(uint64_t seed) : engine_(seed) {}

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(engine_() % static_cast<uint64_t>(high - low + 1));
  }
  template <class Item>
  Item pick(const std::vector<Item>& items) {
    return items[engine_() % items.size()];
  }
  Bytes bytes(int64_t count) {
    Bytes bytes(count);
    for (int64_t i = 0; i < count; i += 8) {
      const uint64_t word = engine_() | 0x0101010101010101;  // never zero, as padding is
      std::memcpy(&bytes[i], &word, std::min<int64_t>(8, count - i));
    }
    return bytes;
  }

  Sizes sizes(int64_t rank, int64_t most) {
    Sizes sizes(rank);
    do {
      std::ranges::generate(sizes, [&] { return pick<int64_t>({1, 2, 3, 5, 9, 16, 17, 32, 41}); });
    } while (numel(sizes) > most);
    return sizes;
  }

  Storage storage(Format format, int64_t most) {
    const int64_t rank = base_of(format) == kNCDHW ? 5 : between(1, 4);
    const int64_t c0 = format == kFractalNZ ? pick<int64_t>({0, 0, 0, 8}) : 0;
    return {format, sizes(rank, most), pick(kItemSizes), c0};
  }

  // Slices, steps and permutes of `window`.
  StridedView part_of(StridedView window) {
    const auto rank = static_cast<int64_t>(window.sizes.size());
    for (int64_t i = 0; i < rank; ++i) {
      if (between(0, 1) == 0) {
        const int64_t start = between(0, window.sizes[i] / 2);
        const auto step = pick<int64_t>({1, 1, 1, 2, 3, 16});
        window.offset += start * window.strides[i];
        window.sizes[i] = between(1, tiles(window.sizes[i] - start, step));
        window.strides[i] *= step;
      }
      const int64_t other = between(0, 1) == 0 ? i : between(0, i);
      std::swap(window.sizes[i], window.sizes[other]);
      std::swap(window.strides[i], window.strides[other]);
    }
    return window;
  }

  // A view of these sizes whose elements are all distinct, with gaps that fit no tile.
  StridedView scattered(const Sizes& sizes, int64_t item_size) {
    StridedView window = {sizes, sizes, pick<int64_t>({0, 0, 1, 21}), item_size};
    std::vector<size_t> order(sizes.size());
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), engine_);
    auto stride = pick<int64_t>({1, 1, 1, 2});
    for (const size_t dim : order) {
      window.strides[dim] = stride;
      stride = stride * sizes[dim] + pick<int64_t>({0, 0, 0, 1, 7});
    }
    return window;
  }

  StridedView any_strides(const Sizes& sizes, int64_t item_size) {
    StridedView window = {sizes, sizes, between(0, 40), item_size};
    std::ranges::generate(window.strides, [&] { return between(0, 3) * between(0, 30); });
    return window;
  }

  // A storage of any format and item size that is just large enough for `window`.
  Storage storage_for(const StridedView& window) {
    Storage result = storage(between(0, 2) == 0 ? kND : pick(kTiledFormats), 200);
    result.sizes[between(0, static_cast<int64_t>(result.sizes.size()) - 1)] *=
        tiles(window.end(), result.logical_bytes());
    return result;
  }

 private:
  std::mt19937_64 engine_;
};

// Runs the plan on every instruction set, streamed and not, and at an unaligned address too.
void check_plan(const layout::CopyPlan& plan, const Bytes& before, const Bytes& source,
                const Bytes& expected) {
  constexpr size_t kMargin = 128;
  const std::vector<kernels::Cores> all = all_cores();
  for (size_t i = 0; i < 2 * all.size(); ++i) {
    const kernels::Cores& cores = all[i / 2];
    Bytes memory(before.size() + 2 * kMargin);
    const size_t skew = cores.threads == 1 ? 0 : 6;
    std::byte* to = memory.data() + 64 - reinterpret_cast<uintptr_t>(memory.data()) % 64 + skew;
    std::ranges::copy(before, to);
    kernels::copy(plan, to, source.data(), cores, i % 2 == 0 ? 0 : kernels::kStreamedBytes);
    REQUIRE(std::memcmp(to, expected.data(), expected.size()) == 0);
    const auto is_zero = [](std::byte byte) { return byte == std::byte{0}; };
    REQUIRE(std::all_of(memory.data(), to, is_zero));
    REQUIRE(std::all_of(to + before.size(), memory.data() + memory.size(), is_zero));
  }
}

void check_copy(Layouts& random, const Storage& to, const StridedView& to_window,
                const Storage& from, const StridedView& from_window) {
  const Bytes source = random.bytes(from.physical_bytes());
  const Bytes before = random.bytes(to.physical_bytes());
  const int64_t unit = std::min({to.item_size, from.item_size, to_window.item_size});
  Bytes expected = before;
  for (int64_t index = 0, count = numel(to_window.sizes); index < count; ++index) {
    const int64_t to_byte = logical_byte(to_window.view(), index);
    const int64_t from_byte = logical_byte(from_window.view(), index);
    for (int64_t i = 0; i < to_window.item_size; i += unit) {
      std::memcpy(&expected.at(physical_byte(to.buffer(), to_byte + i)),
                  &source.at(physical_byte(from.buffer(), from_byte + i)), unit);
    }
  }
  check_plan(plan_copy(to.buffer(), to_window.view(), from.buffer(), from_window.view()), before,
             source, expected);
}

void check_cast(Layouts& random, const Storage& to, const Storage& from) {
  const Bytes source = random.bytes(from.physical_bytes());
  Bytes expected(to.physical_bytes());
  for (int64_t i = 0, count = numel(to.sizes); i < count; ++i) {
    std::memcpy(&expected.at(physical_element(to.buffer(), i) * to.item_size),
                &source.at(physical_element(from.buffer(), i) * to.item_size), to.item_size);
  }
  check_plan(plan_cast(to.buffer(), from.buffer()), random.bytes(to.physical_bytes()), source,
             expected);
}

void check_casts(Layouts& random, const Storage& tiled) {
  const Storage plain = {base_of(tiled.format), tiled.sizes, tiled.item_size};
  check_cast(random, tiled, plain);
  check_cast(random, plain, tiled);
}

}  // namespace

TEST_CASE("copy casts between all formats of a family") {
  Layouts random(1);
  for (int round = 0; round < 10; ++round) {
    for (const Format format : kTiledFormats) {
      const Storage tiled = random.storage(format, 4000);
      check_casts(random, tiled);
      for (const Format other : kTiledFormats) {
        if (base_of(other) == base_of(format)) {
          check_cast(random, {other, tiled.sizes, tiled.item_size}, tiled);
        }
      }
    }
  }
}

TEST_CASE("copy zeroes padding and nothing else") {
  Layouts random(2);
  for (int round = 0; round < 100; ++round) {
    const Storage storage = random.storage(random.pick(kTiledFormats), 3000);
    const Bytes before = random.bytes(storage.physical_bytes());
    Bytes expected(before.size());
    for (int64_t byte = 0; byte < storage.logical_bytes(); ++byte) {
      const int64_t at = physical_byte(storage.buffer(), byte);
      expected[at] = before[at];
    }
    check_plan(plan_padding(storage.buffer()), before, {}, expected);
  }
}

TEST_CASE("copy reads and writes slices and permutes") {
  Layouts random(3);
  for (int round = 0; round < 600; ++round) {
    const Storage storage =
        random.storage(round % 3 == 0 ? kND : random.pick(kTiledFormats), 10000);
    const StridedView part = random.part_of(dense(storage.sizes, storage.item_size));
    const StridedView other = round % 2 == 0 ? dense(part.sizes, part.item_size)
                                             : random.scattered(part.sizes, part.item_size);
    const Storage other_storage = random.storage_for(other);
    check_copy(random, other_storage, other, storage, part);
    check_copy(random, storage, part, other_storage, other);
  }
}

TEST_CASE("copy follows any strides and item sizes") {
  Layouts random(4);
  for (int round = 0; round < 800; ++round) {
    const Sizes sizes = random.sizes(random.between(0, 4), 1000);
    const int64_t item_size = random.pick(kItemSizes);
    const StridedView to = random.scattered(sizes, item_size);
    const StridedView from = random.any_strides(sizes, item_size);
    check_copy(random, random.storage_for(to), to, random.storage_for(from), from);
  }
}

TEST_CASE("copy casts buffers of many blocks") {
  Layouts random(5);
  const std::vector<std::pair<Format, Sizes>> cases = {
      {kFractalNZ, {2, 131, 301}},     {kFractalNZ, {128, 512}},
      {kFractalNZC0_2, {150, 301}},    {kFractalNZ, {1, 3001}},
      {kNC1HWC0, {2, 35, 29, 31}},     {kNC1HWC0, {1, 1, 90, 91}},
      {kFractalZ, {70, 83, 3, 3}},     {kFractalZ, {3, 17, 15, 15}},
      {kFractalZ, {200, 209, 1, 1}},   {kNDHWC, {2, 3, 5, 41, 43}},
      {kNDHWC, {1, 2, 9, 41, 43}},     {kNDHWC, {1, 51, 3, 19, 21}},
      {kNDC1HWC0, {2, 19, 3, 19, 21}}, {kFractalZ3D, {37, 50, 3, 3, 3}}};
  for (const auto& [format, sizes] : cases) {
    for (const int64_t item_size : kItemSizes) {
      check_casts(random, {format, sizes, item_size});
    }
  }
}

TEST_CASE("copy permutes views of many blocks") {
  Layouts random(6);
  for (int round = 0; round < 150; ++round) {
    Sizes sizes = random.sizes(random.between(1, 3), 3000);
    sizes.insert(sizes.begin() + random.between(0, 1), random.between(60000, 90000) / numel(sizes));
    const Storage storage = {round % 4 == 0 ? kFractalNZ : kND, sizes, random.pick(kItemSizes)};
    const StridedView part = random.part_of(dense(sizes, storage.item_size));
    const StridedView whole = dense(part.sizes, part.item_size);
    const Storage plain = {kND, part.sizes, part.item_size};
    check_copy(random, plain, whole, storage, part);
    check_copy(random, storage, part, plain, whole);
  }
}

TEST_CASE("copy moves long runs") {
  Layouts random(7);
  for (const int64_t run : {1024, 5001, 70001, 300007}) {
    const Storage storage = {kND, {4, run + 9}, 1};
    check_copy(random, storage, {{3, run}, {run + 1, 1}, 5, 1}, storage, {{3, run}, {0, 1}, 3, 1});
    check_copy(random, storage, {{run}, {1}, 5, 1}, storage, {{run}, {1}, 3, 1});
  }
}

TEST_CASE("copy takes 64 dimensions") {
  Layouts random(8);
  Sizes sizes(64, 1);
  for (size_t i = 0; i < sizes.size(); i += 5) {
    sizes[i] = 2;
  }
  const StridedView from = dense(sizes, 2);
  StridedView to = from;
  std::exclusive_scan(sizes.begin(), sizes.end(), to.strides.begin(), int64_t{1},
                      std::multiplies<>());
  check_copy(random, {kFractalNZ, {91, 91}, 2}, to, {kND, sizes, 2}, from);
}

TEST_CASE("copy of nothing touches nothing") {
  const Storage empty = {kFractalNZ, {3, 0, 5}, 2};
  const StridedView window = dense(empty.sizes, 2);
  const Bytes before(64, std::byte{7});
  check_plan(plan_cast(empty.buffer(), {kND, empty.sizes, 2}), before, {}, before);
  check_plan(plan_padding(empty.buffer()), before, {}, before);
  check_plan(plan_copy(empty.buffer(), window.view(), {}, window.view()), before, {}, before);
}

TEST_CASE("copy into a view that overlaps itself stays inside it") {
  Layouts random(9);
  for (int round = 0; round < 200; ++round) {
    const StridedView to = random.any_strides(random.sizes(3, 30000), random.pick(kItemSizes));
    const StridedView from = random.scattered(to.sizes, to.item_size);
    const Storage storage = random.storage_for(to);
    const Bytes before = random.bytes(storage.physical_bytes());
    Bytes expected = before;
    for (int64_t byte = 0, count = numel(to.sizes) * to.item_size; byte < count; ++byte) {
      const int64_t at = logical_byte(to.view(), byte / to.item_size) + byte % to.item_size;
      expected.at(physical_byte(storage.buffer(), at)) = std::byte{2};
    }
    check_plan(plan_copy(storage.buffer(), to.view(), {}, from.view()), before,
               Bytes(from.end(), std::byte{2}), expected);
  }
}

TEST_CASE("copy of one row of a huge buffer costs one row") {
  const Storage huge = {kFractalNZ, {100'003, 1'000'003}, 2};
  const StridedView row = {{1'000'003}, {1}, int64_t{100'002} * 1'000'003, 2};
  const StridedView whole = dense(row.sizes, 2);
  int64_t boxes = 0;
  int64_t bytes = 0;
  for_each_copied_box(
      plan_copy({}, whole.view(), huge.buffer(), row.view()), [&](const layout::Box& box) {
        ++boxes;
        bytes += box.bytes();
        REQUIRE(box.from == physical_byte(huge.buffer(), 2 * row.offset + box.to));
        for (const layout::Axis& axis : box.axes) {
          const int64_t last = axis.size - 1;
          REQUIRE(box.from + last * axis.from ==
                  physical_byte(huge.buffer(), 2 * row.offset + box.to + last * axis.to));
        }
      });
  REQUIRE(boxes == 2);
  REQUIRE(bytes == 2'000'006);
}

}  // namespace softnpu::test
