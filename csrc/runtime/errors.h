// The card's way of ending an error, and of keeping quiet.
#pragma once

#include <string>

#include "card/error_codes.h"

namespace softnpu::runtime {

using card::ErrorCode;

// The "\n[ERROR] ..." line, or nothing under TORCH_NPU_COMPACT_ERROR_OUTPUT.
std::string error_suffix(ErrorCode code);

// A UserWarning, unless the environment silences the card's warnings.
void warn(const std::string& message);

// The same, once per process and `key`.
void warn_once(const std::string& key, const std::string& message);

// A call through torch.ops installs no warning handler, so PyTorch prints its warnings to stderr,
// out of reach of Python's filters. Ours go to the sink instead.
void set_warning_sink(void (*sink)(const std::string& message));

}  // namespace softnpu::runtime
