// The private parts of what a PyTorch device has to implement.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/profiler/stubs/base.h>

namespace softnpu::compat {

// An event is a pointer that record() fills in. PyTorch passes none that was never recorded.
using DeviceGuardInterface = c10::impl::DeviceGuardImplInterface;

// The clock of torch.autograd.profiler. It is never destroyed.
using ProfilerClockInterface = torch::profiler::impl::ProfilerStubs;
using ProfilerMoment = torch::profiler::impl::ProfilerVoidEventStub;

inline void set_profiler_clock(ProfilerClockInterface* clock) {
  torch::profiler::impl::registerPrivateUse1Methods(clock);
}

// Aligned host memory that passes no allocator, and so is never a kernel's scratch.
using c10::alloc_cpu;
using c10::free_cpu;

// Of 53 bits, as CUDA's, so that a double holds it.
inline uint64_t random_seed() { return c10::detail::getNonDeterministicRandom(/*is_cuda=*/true); }

// Throws unless it is a contiguous uint8 tensor on the CPU.
inline void check_generator_state(const c10::TensorImpl& state) {
  at::detail::check_rng_state(state);
}

}  // namespace softnpu::compat
