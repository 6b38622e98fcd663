// Keeps PyTorch's idle threads from spinning for a core that is not there.
//
// An idle OpenMP thread polls for milliseconds. That is quick while each has a core, and takes the
// core from a thread that has work while they do not. libgomp reads its spin count only as it
// loads, but it polls just 100 times while it manages more threads than there are CPUs. So while
// this process is being preempted, a team of sleeping threads tips that count.
#pragma once

namespace softnpu::runtime {

// Call it before work that may use the thread pool. Most calls only read a coarse clock.
void watch_for_contention();

}  // namespace softnpu::runtime
