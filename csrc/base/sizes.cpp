#include "base/sizes.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <locale>
#include <sstream>

#include "base/text.h"

namespace softnpu {

std::optional<int64_t> parse_size(std::string_view text) {
  const std::string size = lowered(trimmed(text));
  const size_t digits = std::min(size.find_first_not_of("0123456789."), size.size());
  const auto count = parse_number<double>(std::string_view(size).substr(0, digits));
  std::string_view unit = trimmed(std::string_view(size).substr(digits));
  int shift = 0;
  if (const size_t prefix = unit.empty() ? unit.npos : std::string_view("kmgt").find(unit[0]);
      prefix != unit.npos) {
    shift = 10 * static_cast<int>(prefix + 1);
    unit.remove_prefix(unit.substr(1).starts_with('i') ? 2 : 1);
  }
  if (!count || !(unit.empty() || unit == "b") || std::ldexp(*count, shift) >= 0x1p62) {
    return std::nullopt;
  }
  return static_cast<int64_t>(std::ldexp(*count, shift));
}

std::string format_size(int64_t size) {
  if (size <= kKiB) {
    return std::to_string(size) + " bytes";
  }
  const auto [unit, name] = size <= kMiB   ? std::pair(kKiB, " KiB")
                            : size <= kGiB ? std::pair(kMiB, " MiB")
                                           : std::pair(kGiB, " GiB");
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::fixed << std::setprecision(2)
       << static_cast<double>(size) / static_cast<double>(unit) << name;
  return text.str();
}

}  // namespace softnpu
