// Lists of names, as tables and calls spell them: {"query", "key"}.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string_view>

namespace softnpu {

using Name = std::string_view;
// A table of them is const, since gcc 12 cannot make it constexpr.
using Names = std::initializer_list<Name>;

template <class List = Names>
constexpr bool is_in(Name name, const List& list) {
  return std::ranges::find(list, name) != std::ranges::end(list);
}

}  // namespace softnpu
