// What upstream's documents say of ATen's operators. The card takes more than they list.
#pragma once

#include "card/op_facts.h"

namespace softnpu::card {

// `op` is an overload without its namespace. Both are empty for one that is not documented at all.
std::vector<Name> undocumented_dtypes(Name op);
ChipSet documented_as_unsupported_on(Name op);

}  // namespace softnpu::card
