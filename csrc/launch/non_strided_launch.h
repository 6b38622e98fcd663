// Launch for an operator with a non-strided operand or layout: see non_strided.h.
#pragma once

#include "launch/operator.h"

namespace softnpu::launch {

// `kind` is the CPU's key for a kind of non-strided tensor, such as SparseCPU.
bool goes_to_non_strided_launch(const c10::OperatorHandle& handle, c10::DispatchKey kind);

// Runs the CPU's kernel on the device's memory. The card's rules are not applied, since what it
// does with these tensors is not known.
void launch_non_strided(const Operator& op, c10::DispatchKey kind, Stack& stack);

template <c10::DispatchKey Kind>
void launch_non_strided(const Operator& op, Stack& stack) {
  launch_non_strided(op, Kind, stack);
}

}  // namespace softnpu::launch
