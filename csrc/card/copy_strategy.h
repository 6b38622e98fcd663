// How the card's aclop path would carry out a copy. The values never depend on it: it shows only
// in profiler events and in the format of a clone.
#pragma once

#include <vector>

#include "layout/format.h"

namespace softnpu::card {

struct CopyStrategy {
  std::vector<const char*> events;  // static strings, in the card's order
  bool keeps_format = false;        // Reshape or Slice matched the source in its own format
};

// For clone() and contiguous(). `combined` is COMBINED_ENABLE.
CopyStrategy strategy_for_clone(const layout::Buffer& from, const layout::View& from_view,
                                bool combined);

// For to.copy_(from). from_view has the source's own sizes, before any broadcast.
CopyStrategy strategy_for_copy(const layout::Buffer& to, const layout::View& to_view,
                               const layout::Buffer& from, const layout::View& from_view,
                               bool combined);

struct InputTreatment {
  std::vector<const char*> events;
  bool redescribes = false;  // the card rewrites the descriptor to the view's shape
};

// For an input of an aclop-path operator.
InputTreatment treatment_of_input(const layout::Buffer& buffer, const layout::View& view,
                                  bool combined);

}  // namespace softnpu::card
