// Holds one call against the card's rules.
#pragma once

#include "launch/operand_info.h"
#include "runtime/thread_flag.h"

namespace softnpu::launch {

inline constexpr int64_t kMaxAclnnRank = 8;

// Raises what the card would certainly raise, and gives its warning for a fallback to the host.
void judge(const Operator& op, const Survey& seen, const c10::IValue* arguments);

// While one lives, this thread's calls are pieces of an operator that the card runs whole, and
// which has been judged as such.
struct JudgedWhole : runtime::ThreadFlag<JudgedWhole> {};

}  // namespace softnpu::launch
