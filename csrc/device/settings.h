// The environment variables that configure the device.
#pragma once

#include <string>
#include <vector>

#include "card/chips.h"
#include "kernels/isa.h"

namespace softnpu::device {

inline constexpr int kMaxDevices = 32;

struct Settings {
  const card::Chip* chip;
  bool card_rules;            // SOFTNPU_RULES
  const kernels::Isa* isa;    // the host's best, capped by SOFTNPU_ISA
  bool refuse_host_fallback;  // TORCH_NPU_FALLBACK_CPU_DISABLE
  std::string chip_name;      // the chip's, with the suffix that an Ascend950 may have
  int64_t memory;             // SOFTNPU_MEMORY
  int streams_per_pool;       // STREAMS_PER_DEVICE
  int task_queue;             // TASK_QUEUE_ENABLE, or 0 under ASCEND_LAUNCH_BLOCKING
  bool inf_nan;               // the chip's, unless INF_NAN_MODE_ENABLE asks for saturation
};

// Reads the environment at the first call. A bad value throws, naming the values it takes.
const Settings& settings();

// The rest read the environment as it is now.
Settings read_settings();

// The ids, within the machine, of the devices that this process sees.
std::vector<int> read_visible_devices();

// A variable that is 0 or 1.
bool read_switch(const char* name, bool otherwise);

// A variable's value without surrounding spaces; empty if it is not set.
std::string_view read_variable(const char* name);

}  // namespace softnpu::device
