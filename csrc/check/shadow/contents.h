// Questions about the values in a footprint.
#pragma once

#include "check/shadow/footprint.h"

namespace softnpu::check {

// A hash of the footprint's bytes.
uint64_t digest(const Footprint& footprint);

// A floating format of 2, 4 or 8 bytes.
struct FloatFormat {
  int64_t size;
  uint64_t exponent_bits;
};

inline constexpr FloatFormat kFloat16{2, 0x7c00};
inline constexpr FloatFormat kBFloat16{2, 0x7f80};
inline constexpr FloatFormat kFloat32{4, 0x7f800000};
inline constexpr FloatFormat kFloat64{8, 0x7ff0000000000000};

bool any_infinite_or_nan(const Footprint& footprint, FloatFormat format);

}  // namespace softnpu::check
