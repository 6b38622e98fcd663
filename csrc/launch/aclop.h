// What the card's aclop path does besides computing: it prepares inputs, and tiles some results.
#pragma once

#include "launch/op_info.h"
#include "layout/format.h"

namespace softnpu::launch {

// Records the events of each input, and rewrites descriptors where the card does.
void prepare_inputs(const OpInfo& op, const c10::IValue* arguments);

// The formats that an operator asks for, read from its arguments before the kernel uses them up.
class ResultFormats {
 public:
  ResultFormats() = default;  // all by rank, as on the aclnn path
  ResultFormats(const OpInfo& op, const c10::IValue* arguments);

  layout::Format of(size_t index, const at::Tensor& result) const;

 private:
  struct Wish {
    layout::Format format;
    bool gated = true;
  };

  std::array<std::optional<Wish>, 2> wishes_;
};

// The format of a result that would like to be in `format`: gated, and one that holds its sizes.
layout::Format result_format(layout::Format format, c10::IntArrayRef sizes, c10::ScalarType dtype);

}  // namespace softnpu::launch
