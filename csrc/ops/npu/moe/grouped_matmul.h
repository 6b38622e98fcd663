#pragma once

#include "ops/npu/quant/quant_matmul.h"
#include "ops/npu/quant/row_groups.h"

namespace softnpu::ops::npu {

// Runs each group of the rows of `stacked` with its expert: the weight, and the terms of the
// columns, have an entry for each on a first axis. Rows left over become zero.
void run_by_group(const Linear& stacked, const Groups& groups);

// An int64 tensor with an entry for each group.
void check_group_list(const Call& call, const SymInt& groups, Grouping grouping);

// For a plan: applies the card's rule for the tiled weights of a grouped product.
void check_tiled_experts(const Call& call, const Tensor& weight);

}  // namespace softnpu::ops::npu
