// What the benchmarks measure the host with, and what the tests make it fail with.
#include "kernels/gemm/gemm.h"
#include "python/bindings.h"
#include "runtime/context.h"
#include "runtime/out_of_memory.h"

namespace softnpu::python {
namespace {

const Bindings kProbes([](pybind11::module_& module) {
  module.def("run_at_peak",
             [](int64_t steps) { return kernels::run_at_peak(steps, runtime::cores()); });
  module.def("fail_allocations", runtime::fail_allocations);
  module.def("stop_failing_allocations", runtime::stop_failing_allocations);
});

}  // namespace
}  // namespace softnpu::python
