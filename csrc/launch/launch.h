// Launch, the one door: all work on device memory passes through here, in three stages.
//
//   check    holds the call against the card's rules, and makes the host wait where the card would;
//   compute  runs the operator's own kernel if it has one, and otherwise the CPU's;
//   finish   carries a CPU kernel's writes and results over to the device, as the card lays them.
#pragma once

#include "launch/operand_info.h"

namespace softnpu::launch {

// The caller's autograd and autocast have had their turn; the CPU's must not get a second one.
inline constexpr c10::DispatchKeySet kKeysAboveKernels =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset;

// It runs on the current stream of `info.device`. The calls that a task makes are not tasks.
struct Task {
  const OpInfo& op;
  const OperandInfo& info;
  Stack& stack;  // ends with the arguments until the task has run, and then with the results

  c10::IValue* arguments() const { return op.arguments(stack); }
};

// Makes a task of the call, and executes it inside the observers. `host_key` chooses the CPU's
// kernel, such as SparseCPU.
void launch(const OpInfo& op, Stack& stack, c10::DispatchKey host_key = c10::DispatchKey::CPU);

// The three stages. True if a kernel took the npu tensors themselves.
bool execute(const Task& task);

// For a host kernel that calls another operator, on the CPU tensors that it has. Through the
// dispatcher it would get the CPU's kernel, and never ours.
Stack execute_piece(Name op, Stack arguments);

}  // namespace softnpu::launch
