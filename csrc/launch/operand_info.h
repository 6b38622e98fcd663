// One pass over a call's operands: the checks that any device makes, and the facts that the rest of
// launch decides by.
#pragma once

#include "launch/operator.h"

namespace softnpu::launch {

// Of the npu operands.
struct OperandInfo {
  c10::DeviceIndex device = -1;
  DtypeSet dtypes = 0;
  int64_t highest_rank = 0;
  bool any_nz = false;
  bool any_other_tiles = false;
  bool aclop_path = false;

  bool any_tiled() const { return any_nz || any_other_tiles; }
};

// Throws if the operands are not on one device, or one reaches past its storage.
OperandInfo inspect_operands(const Operator& op, const c10::IValue* arguments);

// The facts alone. It also takes fake tensors and functorch's wrappers.
OperandInfo inspect_operands_unchecked(const Operator& op, const c10::IValue* arguments);

// Whether the card would run the call with a kernel of its aclop path.
inline bool takes_aclop_kernel(const Operator& op, const OperandInfo& info) {
  return op.card.aclop && (info.aclop_path || !op.card.aclnn);
}

}  // namespace softnpu::launch
