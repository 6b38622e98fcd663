// The device's life in this process: first use, the current device, and the cores it runs on.
#pragma once

#include <c10/core/Device.h>

#include "kernels/cores.h"

namespace softnpu::runtime {

// Initializes on first use. Throws for a bad setting, and in a child forked after first use.
void ensure_initialized();

bool is_initialized();
bool is_in_bad_fork();

// Before first use it reads the environment anew, and initializes nothing.
c10::DeviceIndex device_count();

c10::DeviceIndex current_device();
void set_current_device(c10::DeviceIndex checked);

// The index that `device` names: the current one if it has none. Initializes, and throws for an
// index out of range.
c10::DeviceIndex checked_index(c10::Device device);

// PyTorch's thread pool and the instruction set that the settings allow.
kernels::Cores cores();

// Tells the runtime that the host is about to wait for the current stream of `device`.
void synchronize_for_host(c10::DeviceIndex device);

// What happens when the host waits for the device.
enum class SyncDebugMode { kQuiet, kWarn, kError };
SyncDebugMode sync_debug_mode();
void set_sync_debug_mode(SyncDebugMode mode);

}  // namespace softnpu::runtime
