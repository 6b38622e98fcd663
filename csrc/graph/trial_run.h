// Note [Trial run]
// Only its kernel knows for sure what results a task has, so a task that is recorded also runs
// once, unobserved. It writes blank pages in place of older memory, and draws from a copy of its
// generator, so other threads see nothing of it. Its operands may hold garbage then, so a kernel
// that rejects their values is tried again with harmless ones.
#pragma once

#include "graph/new_memory.h"
#include "launch/launch.h"
#include "launch/observer.h"

namespace softnpu::graph {

// No autograd, autocast or Python mode of the caller sees what a recorded kernel calls.
inline constexpr c10::DispatchKeySet kCallersKeys = launch::kKeysAboveKernels | c10::python_ks;

// Where the call names an npu generator. Null if it names none.
c10::IValue* generator_argument(const launch::OpInfo& op, c10::IValue* arguments);

// Leaves the results on the task's stack, and returns the copy of `generator` as the task left it.
at::Generator trial_run(const launch::Task& task, const launch::Stack& arguments, NewMemory& fresh,
                        const at::Generator& generator);

}  // namespace softnpu::graph
