// Reading the text of settings.
#pragma once

#include <algorithm>
#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace softnpu {

inline std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

inline std::string lowered(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  return lower;
}

// The trimmed items of a comma list. A comma inside square brackets does not end an item.
inline std::vector<std::string_view> comma_items(std::string_view text) {
  std::vector<std::string_view> items;
  size_t start = 0;
  bool bracketed = false;
  for (size_t at = 0; at < text.size(); ++at) {
    bracketed = text[at] == '[' || (bracketed && text[at] != ']');
    if (text[at] == ',' && !bracketed) {
      items.push_back(trimmed(text.substr(start, at - start)));
      start = at + 1;
    }
  }
  items.push_back(trimmed(text.substr(start)));
  return items;
}

// Nothing unless the whole text is one number.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// The text in quotes, in printable ASCII, so that any bytes make a valid message.
inline std::string in_quotes(std::string_view text) {
  std::string safe = "'";
  for (const char letter : text) {
    safe += letter >= ' ' && letter <= '~' ? letter : '?';
  }
  return safe + "'";
}

}  // namespace softnpu
