// Applies card/rules.cpp for the chosen chip, and tells the checker. Ask only once a call has
// broken a rule: the look-up is by name.
#pragma once

#include <c10/util/StringUtil.h>

#include <string>
#include <string_view>

#include "runtime/device_listener.h"
#include "runtime/errors.h"

namespace softnpu::runtime {

// False under SOFTNPU_RULES=off, and on a chip that the rule does not hold on.
bool holds(std::string_view rule);

// The same, for a call that the rule changes: the checker records it.
bool enforced(std::string_view rule);

// Raises RuntimeError "<opening> (<the rule's text>; got <seen>)", even under the checker: for a
// call that cannot go on.
[[noreturn]] void refuse(std::string_view rule, const std::string& opening,
                         const std::string& detail, ErrorCode code);

namespace detail {
void report(std::string_view rule, const std::string& detail);
void report_refusal(std::string_view rule, const std::string& opening, const std::string& detail);
}  // namespace detail

// Records a finding at the user's line, for every chip that the rule holds on. It may wait for the
// interpreter, so hold no lock.
template <class... Detail>
void report(std::string_view rule, const Detail&... detail) {
  if (checking()) [[unlikely]] {
    detail::report(rule, c10::str(detail...));
  }
}

// Raises as refuse() does if the rule holds. The checker records it instead, and the call goes on.
template <class... Detail>
void refuse_if_enforced(std::string_view rule, ErrorCode code, const std::string& opening,
                        const Detail&... detail) {
  if (checking()) {
    detail::report_refusal(rule, opening, c10::str(detail...));
  } else if (holds(rule)) {
    refuse(rule, opening, c10::str(detail...), code);
  }
}

// How the card opens the message of a kernel that rejects its operands.
std::string kernel_failure(std::string_view op, const std::string& kernel);

}  // namespace softnpu::runtime
