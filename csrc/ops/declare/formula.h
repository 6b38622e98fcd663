// Backward operators that are derived from the forward one's formula. See Note [Gradients].
#pragma once

#include "ops/declare/declaration.h"

namespace softnpu::ops::npu {

// Of the default backward operator, for a forward one with that schema.
c10::FunctionSchema derived_schema(const Declaration& forward, const c10::FunctionSchema& schema);

// The `plan` and the `compute` of such an operator.
Shapes plan_derived(const Declaration& forward, const Call& call);
Tensors compute_derived(const Declaration& forward, const HostCall& call);

}  // namespace softnpu::ops::npu
