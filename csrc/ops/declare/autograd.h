// The kernels of an npu:: operator that run above its backend.
#pragma once

#include <torch/library.h>

#include "card/npu_schemas.h"
#include "ops/declare/declaration.h"

namespace softnpu::ops::npu {

// Note [No derivative]: where the card has none, its forward pass runs, and its backward pass only
// warns. Here the results and the written operands, plain buffers too, get a node that raises once
// a gradient other than zero reaches it. The node calls an operator for that, because torch.compile
// traces a backward pass that may never run, and feeds it zeros for results that no loss uses.

// Records the declaration's derivative, or, where it has none, a node that raises.
torch::CppFunction autograd_kernel(const Declaration& declaration, card::Derivative derivative);

// Counts a write to each argument that the schema marks as written.
torch::CppFunction version_kernel();

}  // namespace softnpu::ops::npu
