// ATen's indexed writes to a tensor that the CPU's kernel cannot take as it lies, since it is tiled
// or its sums must be in float32. They cost what the slices that they name cost.
#pragma once

#include <c10/util/FunctionRef.h>

#include "launch/op_info.h"

namespace softnpu::launch {

// Runs `kernel` on the same call, restated for a plain CPU copy of those slices, and writes them
// back. False, with nothing changed, for any other operator, for a call that is cheaper on the
// whole tensor, and for a faulty one, whose error must name the true sizes.
bool run_on_slices(const OpInfo& op, Stack& stack, c10::function_ref<void()> kernel);

}  // namespace softnpu::launch
