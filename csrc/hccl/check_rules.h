// What the card asks of the operands of a collective.
#pragma once

#include "hccl/collective.h"

namespace softnpu::hccl {

enum class Layout {
  kAny,
  kDense,       // non-overlapping and dense
  kContiguous,  // channels-last strides pass
  kRaw,         // the card takes the bytes at the data pointer as row-major, unchecked
};

// One of the backend's methods.
struct Form {
  const char* name;  // as the card's errors have it
  Layout inputs = Layout::kContiguous;
  Layout outputs = Layout::kContiguous;
};

// Throws if the card would refuse the call. It has at least one tensor.
void check_rules(const Form& form, const Collective& call);

// The elements in each rank's block of `tensor`, given the rows in each. None means equal blocks.
std::vector<int64_t> block_counts(const at::Tensor& tensor, c10::IntArrayRef rows, int ranks);

}  // namespace softnpu::hccl
