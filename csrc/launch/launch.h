// Launch, the one door: all work on device memory passes through here.
#pragma once

#include "launch/operand_info.h"

namespace softnpu::launch {

// The caller's autograd and autocast have had their turn; the CPU's must not get a second one.
inline constexpr c10::DispatchKeySet kKeysAboveKernels =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;

// Checks the call against the device and the card's rules, tells the observers, and runs it: with
// the operator's own kernel if it has one, and otherwise with the CPU's, on the device's memory.
void launch(const Operator& op, Stack& stack);

// Its inner parts, for work that is replayed: all that follows the observers, and the kernel alone
// on CPU tensors.
void run_task(const Operator& op, const OperandInfo& info, Stack& stack);
void run_relabelled(const Operator& op, const OperandInfo& info, Stack& stack);

}  // namespace softnpu::launch
