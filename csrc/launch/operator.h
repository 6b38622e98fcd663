// All that launch knows of an operator, worked out once.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <vector>

#include "card/card_kernels.h"
#include "card/rules.h"
#include "launch/kernel.h"

namespace softnpu::launch {

using DtypeSet = uint64_t;

constexpr DtypeSet dtype_bit(c10::ScalarType dtype) {
  return DtypeSet{1} << static_cast<int>(dtype);
}

struct Operator {
  // An argument that holds a tensor, or a list of them.
  struct Operand {
    size_t position;
    bool written;
    bool may_be_on_host;
  };

  struct DtypeRefusal {
    const card::Rule* rule;
    DtypeSet dtypes;
  };

  explicit Operator(const c10::OperatorHandle& handle);

  c10::OperatorHandle handle;
  std::string name;      // "aten::add.Tensor"
  std::string overload;  // "add.Tensor"
  Kernel kernel;

  size_t argument_count;
  std::vector<Operand> operands;  // those that are written come first
  std::optional<size_t> generator_position;
  std::optional<size_t> device_position;
  std::optional<size_t> accumulate_position;
  bool returns_view = false;

  // Its notes: see schema_notes.h.
  bool moves_bytes;
  bool indexes_host;
  bool waits_for_device;
  bool accumulates;

  card::CardKernel card;
  bool takes_nz;
  std::string fallback_name;  // what the card would run on the host, if anything
  std::vector<DtypeRefusal> refusals;

  c10::IValue* arguments(Stack& stack) const {
    return stack.data() + stack.size() - argument_count;
  }
};

// Calls `visit` for each defined tensor of one argument.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      visit(value.toTensor());
    }
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) {
      for_each_tensor(element, visit);
    }
  }
}

// Replaces each defined tensor of one argument or result. A list is copied: its owner keeps it.
template <class Replace>
void replace_tensors(c10::IValue& value, const Replace& replace) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) {
      value = replace(value.toTensor());
    }
  } else if (value.isList()) {
    const c10::List<c10::IValue> list = std::move(value).toList();
    c10::List<c10::IValue> replaced(list.elementType());
    replaced.reserve(list.size());
    for (size_t index = 0; index < list.size(); ++index) {
      c10::IValue element = list.use_count() == 1 ? list.extract(index) : list.get(index);
      replace_tensors(element, replace);
      replaced.push_back(std::move(element));
    }
    value = std::move(replaced);
  }
}

// The host needs a value, or the size of a result that depends on values.
inline bool makes_host_wait(const Operator& op, const c10::IValue* arguments) {
  if (!op.waits_for_device) {
    return false;
  }
  if (op.indexes_host) {
    bool masked = false;
    for_each_tensor(arguments[1], [&](const at::Tensor& index) {
      masked |= !index.is_cpu() && (index.dtype() == at::kBool || index.dtype() == at::kByte);
    });
    return masked;
  }
  if (op.name.starts_with("aten::repeat_interleave")) {
    return op.name.ends_with(".Tensor") && arguments[1].isNone();  // its output_size
  }
  return true;
}

// Whether the second argument is a number on the host, for which the card has kernels of its own.
bool has_scalar_operand(const Operator& op, const c10::IValue* arguments);

bool returns_view(const c10::FunctionSchema& schema);

// ATen's or ours: the tables describe it, and it stays loaded. `name` has its namespace.
bool is_built_in(std::string_view name);

}  // namespace softnpu::launch
