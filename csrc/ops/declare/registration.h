#pragma once

#include <string_view>
#include <vector>

#include "card/chips.h"
#include "card/npu_schemas.h"

namespace softnpu::ops::npu {

// Defines every operator of the card, with the kernels that were declared. It must come before
// launch::register_operators(), which sends those to launch.
void define_operators();

// One overload.
struct Listing {
  std::string_view space;  // "npu", "atb", or "softnpu" for what the card lacks
  std::string_view name;   // "npu_max.dim"
  card::Derivative derivative;
  card::Exposure exposure;
  bool built;
  std::string_view modes;
  std::string_view missing;
  bool has_host_operands;
  card::ChipSet chips;
  card::ChipSet listed_for;
};

const std::vector<Listing>& listings();

}  // namespace softnpu::ops::npu
