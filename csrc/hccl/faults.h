// The card's error codes for distributed calls.
#pragma once

#include <c10/util/Exception.h>

#include "runtime/errors.h"

namespace softnpu::hccl {

inline constexpr runtime::ErrorCode kBadParameter{2001};
inline constexpr runtime::ErrorCode kBadType{2002};
inline constexpr runtime::ErrorCode kBadValue{2003};
inline constexpr runtime::ErrorCode kUnsupported{2007};
inline constexpr runtime::ErrorCode kTimedOut{2011};
inline constexpr runtime::ErrorCode kCallFailed{2200};

// Raises RuntimeError.
template <class... Words>
void require(bool holds, runtime::ErrorCode code, const Words&... words) {
  TORCH_CHECK(holds, words..., runtime::error_suffix(code));
}

// Raises DistBackendError: the fault lies among the ranks, and not in this one's call alone.
template <class... Words>
[[noreturn]] void fail(runtime::ErrorCode code, const Words&... words) {
  C10_THROW_ERROR(DistBackendError, c10::str(words..., runtime::error_suffix(code)));
}

}  // namespace softnpu::hccl
