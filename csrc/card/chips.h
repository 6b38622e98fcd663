// The chips that SoftNPU can act as.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace softnpu::card {

// Chips of one series behave alike, and differ only in their sizes.
enum class Series { k910A, k310P, k910B, k310B, k910_93, k950 };

struct Chip {
  std::string_view name;
  int code;
  Series series;
  int64_t memory;
  int cube_cores;
  int vector_cores;
  int64_t l2_size;

  bool has_bfloat16() const { return series != Series::k910A && series != Series::k310P; }
  // The others saturate, and set an overflow flag.
  bool has_inf_nan() const { return has_bfloat16() && series != Series::k310B; }
  // What the allocator adds to every request before rounding it.
  int64_t allocation_padding() const { return series == Series::k950 ? 0 : 32; }
};

std::span<const Chip> chips();

}  // namespace softnpu::card
