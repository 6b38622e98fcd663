// Counts of bytes: their units, and how people write them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace softnpu {

inline constexpr int64_t kKiB = int64_t{1} << 10;
inline constexpr int64_t kMiB = int64_t{1} << 20;
inline constexpr int64_t kGiB = int64_t{1} << 30;
inline constexpr int64_t kTiB = int64_t{1} << 40;

// "128MiB", "16 GB", "1.5g" or a count of bytes. Every unit is a power of 1024.
std::optional<int64_t> parse_size(std::string_view text);

// As the card's messages print it: "512 bytes", "20.00 MiB".
std::string format_size(int64_t size);

}  // namespace softnpu
