// Operator names, as the tables of this folder spell them.
#pragma once

#include <string_view>

namespace softnpu::card {

// "add_.Tensor" and "add.out" are both of the family "add".
std::string_view family_of(std::string_view op);

// Whether `word` is in a list separated by spaces.
bool lists(std::string_view list, std::string_view word);

}  // namespace softnpu::card
