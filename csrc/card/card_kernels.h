// Which ATen operators have a kernel on the card, and on which of its two paths.
#pragma once

#include <string>
#include <string_view>

namespace softnpu::card {

struct CardKernel {
  bool aclnn = false;  // the path for plain operands while jit_compile is off
  bool aclop = false;  // the path for everything else

  bool exists() const { return aclnn || aclop; }
};

// For one overload, such as "add.Tensor".
CardKernel card_kernel(std::string_view op);

// The same, but an overload that is not listed gets what the others of its family have, since
// PyTorch derives one from another.
CardKernel nearest_card_kernel(std::string_view op);

// "aclnnInplaceAdds" for "add_.Tensor" with a scalar operand.
std::string aclnn_name(std::string_view op, bool with_scalar);

}  // namespace softnpu::card
