// Launch for an operator with a compound operand or layout: see compound.h.
#pragma once

#include "launch/operator.h"

namespace softnpu::launch {

// `kind` is the CPU's key for a kind of compound tensor, such as SparseCPU.
bool goes_to_compound_launch(const c10::OperatorHandle& handle, c10::DispatchKey kind);

// Runs the CPU's kernel on the device's memory. The card's rules are not applied, since what it
// does with these tensors is not known.
void launch_compound(const Operator& op, c10::DispatchKey kind, Stack& stack);

template <c10::DispatchKey Kind>
void launch_compound(const Operator& op, Stack& stack) {
  launch_compound(op, Kind, stack);
}

}  // namespace softnpu::launch
