// What the checker finds, and where.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "device/streams.h"

namespace softnpu::check {

// Files are numbers that the listener gives out; 0 is none.
struct Site {
  int file = 0;  // the innermost frame of the user's own code
  int line = 0;
  int package_file = 0;  // the frame of the installed package that made the call for it
  int package_line = 0;

  auto operator<=>(const Site&) const = default;
};

// One thing that the program did.
struct Operation {
  Site site;
  std::string_view op;                     // lives as long as the process
  std::optional<device::StreamId> stream;  // none for the host
  bool collective = false;

  bool operator==(const Operation&) const = default;
};

struct Finding {
  struct End {
    std::string_view action;  // "reads"
    Operation operation;
  };

  std::string_view rule;
  std::string detail;
  std::vector<End> ends;          // in the order of the program
  size_t blamed = 0;              // the end at which it is reported
  int64_t bytes = 0;              // moved, for a cost
  uint64_t chips = ~uint64_t{0};  // a bit for each of card::chips(); the rule's own narrow it
};

using Findings = std::vector<Finding>;

template <class Test>
uint64_t chips_where(const Test& test) {
  uint64_t chips = 0;
  for (size_t chip = 0; chip < card::chips().size(); ++chip) {
    chips |= static_cast<uint64_t>(test(card::chips()[chip])) << chip;
  }
  return chips;
}

}  // namespace softnpu::check
