// How much more memory the machine under the device can give.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

namespace softnpu::device {

inline void* pointer(int64_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

struct HostRoom {
  int64_t bytes = std::numeric_limits<int64_t>::max();
  std::string_view limit;  // what sets it, in words
};

// The smaller of the host's available memory and the control groups' room, minus some headroom.
// `root` is put before the paths in /proc and /sys.
HostRoom physical_room(const std::string& root = "");

// What `ulimit -v` still allows, minus the same headroom.
HostRoom address_room();

// Ranks on one machine divide its memory: from now on physical_room() lets this process grow by no
// more than one part in `ranks` of what is available now. `root` is as there.
void share_host_memory(int ranks, const std::string& root = "");

}  // namespace softnpu::device
