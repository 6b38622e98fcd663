// What each chip refuses or changes.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "card/chips.h"

namespace softnpu::card {

enum class Certainty {
  kCertain,     // from upstream's host code, or from the card's message in a public report
  kDocumented,  // outside what upstream documents; the card may well take it
  kHazard,      // the result depends on timing or on old memory
  kCost,        // works on the card, but slowly
};

enum class Effect { kRefuses, kChanges, kCorrupts, kWarns };

enum class Level { kAdvice, kWarning, kError };

struct Rule {
  std::string_view id;
  Certainty certainty;
  Effect effect;
  uint32_t series;  // a bit for each Series
  std::string_view text;
  // With these two, launch applies the rule by itself: it refuses those families of operators when
  // an operand has one of those dtypes. "*" is every operator that computes.
  std::string_view operators = {};
  std::string_view dtypes = {};

  bool holds_on(Series chip) const { return (series >> static_cast<int>(chip) & 1) != 0; }
  bool covers(std::string_view op) const;
  Level level() const;
};

std::span<const Rule> all();

// Throws std::logic_error for an id that is not in the table.
const Rule& named(std::string_view id);

}  // namespace softnpu::card
