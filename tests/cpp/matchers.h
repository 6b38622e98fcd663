// doctest, and what it needs to compare and print our values.
#pragma once

#include <doctest/doctest.h>

#include <cmath>
#include <ostream>
#include <vector>

namespace softnpu::test {

// Equal to the numbers within |value| * relative + absolute of `value`. Infinity equals only
// itself.
struct Near {
  double value;
  double relative;
  double absolute;

  double allowed() const { return std::abs(value) * relative + absolute; }

  friend bool operator==(double actual, const Near& near) {
    return std::isinf(near.value) ? actual == near.value
                                  : std::abs(actual - near.value) <= near.allowed();
  }

  friend doctest::String toString(const Near& near) {
    return doctest::toString(near.value) + " +- " + doctest::toString(near.allowed());
  }
};

}  // namespace softnpu::test

template <class Item>
struct doctest::StringMaker<std::vector<Item>> {
  static String convert(const std::vector<Item>& items) {
    constexpr size_t kMostShown = 16;
    String text = "[";
    for (size_t i = 0; i < items.size() && i < kMostShown; ++i) {
      text += String(i == 0 ? "" : ", ") + toString(items[i]);
    }
    return text + (items.size() > kMostShown ? ", ...]" : "]");
  }
};
