#pragma once

#include <c10/util/Exception.h>

#include "device/streams.h"
#include "runtime/errors.h"

namespace softnpu::runtime {

// Nanoseconds of the steady clock.
inline int64_t time_of(const device::Event& event) {
  TORCH_CHECK(event.time != 0, "An event that was recorded in a capture has no time: record it ",
              "around the replay instead.", error_suffix(ErrorCode::kUnsupported));
  return event.time;
}

}  // namespace softnpu::runtime
