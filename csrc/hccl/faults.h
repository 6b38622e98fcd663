// Errors of distributed calls, with the card's codes.
#pragma once

#include <c10/util/Exception.h>

#include "runtime/errors.h"

namespace softnpu::hccl {

using enum card::ErrorCode;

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
