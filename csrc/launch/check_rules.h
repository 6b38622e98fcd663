// Holds one call against the card's rules.
#pragma once

#include "launch/operand_info.h"

namespace softnpu::launch {

inline constexpr int64_t kMaxAclnnRank = 8;

// It reads no element. A rule may change the `dtype` argument.
void check_rules(const OpInfo& op, const OperandInfo& info, c10::IValue* arguments);

// Only the rows of card/rule_cases.cpp, for an operator that is no task.
void apply_cases(const OpInfo& op, const OperandInfo& info, c10::IValue* arguments);

// The host needs a value, or the size of a result that depends on values.
bool makes_host_wait(const OpInfo& op, const c10::IValue* arguments);

}  // namespace softnpu::launch
