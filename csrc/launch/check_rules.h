// Holds one call against the card's rules.
#pragma once

#include "launch/operand_info.h"
#include "runtime/thread_flag.h"

namespace softnpu::launch {

inline constexpr int64_t kMaxAclnnRank = 8;

// Raises what the card would certainly raise, and gives its warning for a fallback to the host.
void check_rules(const Operator& op, const OperandInfo& info, const c10::IValue* arguments);

// While one lives, this thread's calls are pieces of an operator that the card runs whole, and
// which has been checked as such.
struct RulesAlreadyChecked : runtime::ThreadFlag<RulesAlreadyChecked> {};

}  // namespace softnpu::launch
