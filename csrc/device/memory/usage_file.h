// How npu-smi learns of this process. If SOFTNPU_PROCESS_DIR names a folder, a file made there
// under the process id holds one int64 for each device of the machine: the bytes reserved on it, or
// -1 if it is not in use. It is unlinked at once, so that no kill leaves it behind, and is found in
// /proc.
#pragma once

#include <cstdint>

namespace softnpu::device {

// `device` is an index as this process sees it. A change of 0 only marks it as in use. A folder
// that cannot be written to is no reason to stop the program, so nothing is thrown for it.
void publish_usage(int device, int64_t change);

}  // namespace softnpu::device
