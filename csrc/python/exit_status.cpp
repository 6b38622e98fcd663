// For a failure that no caller is left to hear of: the process ends as usual, but not with status
// 0.
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "python/bindings.h"

namespace softnpu::python {
namespace {

std::atomic<pid_t> failed = 0;  // a forked child does not inherit the blame

// It runs after the interpreter has finalized, so no exit handler or buffer of Python's is lost.
void replace_success(int status, void* /*argument*/) {
  if (status == EXIT_SUCCESS && failed == getpid()) {
    static_cast<void>(std::fflush(nullptr));
    _exit(EXIT_FAILURE);
  }
}

const Bindings kExitStatus([](pybind11::module_& module) {
  module.def("exit_if_failed", [] { replace_success(EXIT_SUCCESS, nullptr); });
  module.def("fail_at_exit", [] {
    if (failed.exchange(getpid()) == 0) {
      on_exit(replace_success, nullptr);
    }
  });
});

}  // namespace
}  // namespace softnpu::python
