#pragma once

#include <c10/util/Exception.h>

#include "bridge/errors.h"
#include "device/streams.h"

namespace softnpu::bridge {

// Nanoseconds of the steady clock.
inline int64_t time_of(const device::Event& event) {
  TORCH_CHECK(event.time != 0, "An event that was recorded in a capture has no time: record it ",
              "around the replay instead.", ending(Fault::kUnsupported));
  return event.time;
}

}  // namespace softnpu::bridge
