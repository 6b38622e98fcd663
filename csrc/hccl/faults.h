// The card's error codes for distributed calls.
#pragma once

#include <c10/util/Exception.h>

#include "runtime/errors.h"

namespace softnpu::hccl {

inline constexpr runtime::Fault kBadParameter{2001};
inline constexpr runtime::Fault kBadType{2002};
inline constexpr runtime::Fault kBadValue{2003};
inline constexpr runtime::Fault kUnsupported{2007};
inline constexpr runtime::Fault kTimedOut{2011};
inline constexpr runtime::Fault kCallFailed{2200};

// Raises RuntimeError.
template <class... Words>
void require(bool holds, runtime::Fault fault, const Words&... words) {
  TORCH_CHECK(holds, words..., runtime::ending(fault));
}

// Raises DistBackendError: the fault lies among the ranks, and not in this one's call alone.
template <class... Words>
[[noreturn]] void fail(runtime::Fault fault, const Words&... words) {
  C10_THROW_ERROR(DistBackendError, c10::str(words..., runtime::ending(fault)));
}

}  // namespace softnpu::hccl
