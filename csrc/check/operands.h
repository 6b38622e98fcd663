// What a call reads and writes: its schema, corrected by card/schema_notes.cpp.
#pragma once

#include "check/shadow/shadow.h"
#include "launch/operator.h"

namespace softnpu::check {

// All that the checker knows of an operator, worked out once.
struct Usage {
  struct Operand {
    size_t position;
    bool written;
    bool written_only_in_training;
    bool overwritten;
    bool unread_if_beta_is_0;
    bool indexed;
    bool copied;
  };

  explicit Usage(const launch::Operator& op);

  c10::FunctionSchema schema;
  std::string name;  // "add_", or "npu::npu_rms_norm"
  // Empty for an operator that touches no bytes, such as a view.
  std::vector<Operand> operands;
  bool aten;
  bool ours;  // so its notes are complete: any other may be handed a workspace
  bool collective;
  bool is_copy;  // copy_
  std::optional<int> beta_position;
  std::optional<int> training_position;
  // For an operator that touches whole slices of its first operand.
  std::optional<int> index_position;
  std::optional<int> dim_position;

  // For portability.cpp.
  launch::DtypeSet undocumented_dtypes = 0;
  uint64_t unsupporting_chips = 0;
  const char* hf32_switch = nullptr;
  bool computes;
};

// The reference is good for ever.
const Usage& usage_of(const std::string& name, const c10::OperatorHandle& handle);

// Whether it has elements of its own in device or host memory.
bool has_bytes(const at::Tensor& tensor);
Footprint footprint_of(const at::Tensor& tensor);
// The same, but all of the storage for a tiled tensor, whose elements lie scattered in it.
Footprint physical_footprint_of(const at::Tensor& tensor);

Element element_of(const at::Tensor& tensor);

// Nothing for a tensor that is neither on the device nor pinned.
std::optional<Touch> touch_of(const at::Tensor& tensor, bool writes);

// Reads come before writes.
struct Touches {
  std::vector<Touch> by_stream;
  std::vector<Touch> by_host;  // pinned scalars and indices, which the host reads at the call
};
Touches touches_of(const Usage& usage, const c10::IValue* arguments);

}  // namespace softnpu::check
