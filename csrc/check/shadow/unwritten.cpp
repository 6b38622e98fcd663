#include "check/shadow/unwritten.h"

#include <algorithm>
#include <cstring>

namespace softnpu::check {
namespace {

constexpr int64_t kConvincingStretch = 8;

// Beyond this many runs a footprint is not split into ranges, and poison alone decides.
constexpr int64_t kMostRuns = 1024;

int64_t poison_from(Address at, Address end) {
  return std::find_if(bytes_at(at), bytes_at(end), [](auto byte) { return byte != kPoison; }) -
         bytes_at(at);
}

// Whether the poison at `at` fills its suspect range, or enough of it.
bool in_long_stretch(Address at, Address begin, Address end) {
  Address start = at;
  while (start > begin && at - start < kConvincingStretch && *bytes_at(start - 1) == kPoison) {
    --start;
  }
  const int64_t needed = std::min(kConvincingStretch, end - begin);
  return poison_from(start, std::min(end, start + needed)) == needed;
}

}  // namespace

void Unwritten::suspect(const Footprint& footprint, const Operation& allocation) {
  suspects_.assign(footprint.begin, footprint.end(), allocation);
}

void Unwritten::clear(const Footprint& footprint) {
  if (!suspects_.empty() && footprint.run_count() <= kMostRuns) {
    footprint.any_run([&](Address begin, Address end) {
      suspects_.erase(begin, end);
      return false;
    });
  }
}

std::optional<Unwritten::Hole> Unwritten::find(const Footprint& footprint, Element element) {
  if (suspects_.empty()) {
    return std::nullopt;
  }
  // A view with short runs is best scanned in one go, and one with long gaps run by run.
  constexpr int64_t kShortGap = 256;
  const Address end = footprint.end();
  std::optional<Hole> hole;
  if (footprint.dense() || end - footprint.begin <= footprint.run_count() * kShortGap) {
    hole = find(footprint.begin, end, element);
    if (!hole) {
      suspects_.erase(footprint.begin, end);
    }
    if (!hole || footprint.dense()) {
      return hole;
    }
  }
  footprint.any_run([&](Address from, Address to) {
    hole = find(from, to, element);
    return hole.has_value();
  });
  return hole;
}

std::optional<Unwritten::Hole> Unwritten::find(Address begin, Address end, Element element) const {
  Address at = 0;
  const auto holds_poison = [&](Address first, Address last, const Operation& /*allocation*/) {
    const Address stop = std::min(end, last);
    for (Address next = std::max(begin, first); next < stop; next = at + element.size) {
      const void* byte = std::memchr(bytes_at(next), kPoison, stop - next);
      if (byte == nullptr) {
        break;
      }
      at = address_of(byte) - (address_of(byte) - begin) % element.size;
      if (poison_from(at, std::min(end, at + element.size)) == element.size &&
          (!element.may_equal_poison || in_long_stretch(std::max(at, first), first, last))) {
        return true;
      }
    }
    return false;
  };
  const Operation* allocation = suspects_.find(begin, end, holds_poison);
  return allocation == nullptr ? std::nullopt : std::optional(Hole{at, *allocation});
}

void pass_poison_on(std::span<const int64_t> sizes, Elements to, Elements from) {
  if (sizes.empty()) {
    if (poison_from(from.first, from.first + from.size) == from.size) {
      std::memset(bytes_at(to.first), kPoison, to.size);
    }
    return;
  }
  const auto slice = [](Elements whole, int64_t index) {
    return Elements{whole.first + index * whole.strides[0] * whole.size, whole.strides.subspan(1),
                    whole.size};
  };
  for (int64_t index = 0; index < sizes[0]; ++index) {
    pass_poison_on(sizes.subspan(1), slice(to, index), slice(from, index));
  }
}

}  // namespace softnpu::check
