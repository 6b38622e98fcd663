// Float16 and bfloat16 by way of float32, rounded once, as on the card.
#pragma once

#include <c10/util/FunctionRef.h>

#include "launch/operand_info.h"

namespace softnpu::launch {

// Runs `kernel` on the operands of the stack. It widens them first if the operator accumulates
// in their precision, or after the kernel has said that it lacks their dtype.
void run_widening(const OpInfo& op, const OperandInfo& info, Stack& stack,
                  c10::function_ref<void()> kernel);

}  // namespace softnpu::launch
