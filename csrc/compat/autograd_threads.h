// Note [Backward runs on the caller's thread]
// PyTorch's engine gives each accelerator a thread. Here that thread would bring a second OpenMP
// team to the same cores, and once it exists no forked child can run any backward pass. So:
//  - The engine counts devices once, when it starts. The guard reports none until first use, and
//    first use starts the engine beforehand, so it never makes those threads.
//  - The engine keeps a node on the calling thread when multithreading is off, which is a flag of
//    the thread. It asks the guard for a stream before it queues a node of ours, and the guard
//    turns the flag off.
//  - It asks for no stream where a CPU node gives an npu node no gradient at all. So Python's entry
//    to the engine also turns the flag off, before the pass starts.
#pragma once

#include <c10/core/AutogradState.h>

namespace softnpu::compat {

void start_autograd_without_device_threads();

inline void keep_backward_on_this_thread() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

}  // namespace softnpu::compat
