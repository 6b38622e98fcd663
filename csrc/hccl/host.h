// The machine that a rank runs on, and its part of it.
#pragma once

#include <string>

namespace softnpu::hccl {

// Equal for processes that have the same cores and memory. It holds no space.
const std::string& machine_identity();

// Equal for processes that also have the same loopback interface, and so count as having the same
// box of devices. It starts with the machine's identity and a space.
const std::string& host_identity();

// The device's id within the machine.
int physical_device(int device);

// PyTorch counts the machine's cores, also in a container that may use a few. This lowers the
// number of threads to the container's CPU quota, unless the environment has chosen one.
void fit_threads_to_quota();

// Leaves this process one part in `ranks` of the memory and, unless the user has chosen a number
// of threads, of the cores. A count below an earlier one changes nothing.
void take_share_of_machine(int ranks);

}  // namespace softnpu::hccl
