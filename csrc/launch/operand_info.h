// One pass over a call's operands: the checks that any device makes, and the facts that the rest of
// launch decides by.
#pragma once

#include "launch/operator.h"

namespace softnpu::launch {

// Of the npu operands.
struct Survey {
  c10::DeviceIndex device = -1;
  DtypeSet dtypes = 0;
  int64_t highest_rank = 0;
  bool any_nz = false;
  bool any_other_tiles = false;
  bool older_path = false;

  bool any_tiled() const { return any_nz || any_other_tiles; }
};

// Throws if the operands are not on one device, or one reaches past its storage.
Survey survey(const Operator& op, const c10::IValue* arguments);

// The facts alone. It also takes fake tensors and functorch's wrappers.
Survey survey_unchecked(const Operator& op, const c10::IValue* arguments);

// Whether the card would run the call with a kernel of its older path.
inline bool takes_older_kernel(const Operator& op, const Survey& seen) {
  return op.card.older && (seen.older_path || !op.card.aclnn);
}

}  // namespace softnpu::launch
