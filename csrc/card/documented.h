// What upstream's documents say of ATen's operators. The card takes more than they list.
#pragma once

#include <string_view>

#include "card/chips.h"

namespace softnpu::card {

// `op` is an overload without its namespace. Both are false for one that is not documented at all.
bool is_undocumented_dtype(std::string_view op, std::string_view dtype);
bool is_documented_as_unsupported(std::string_view op, Series series);

}  // namespace softnpu::card
