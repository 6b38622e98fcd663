// See Note [Backward runs on the caller's thread].
#include "compat/autograd_threads.h"
#include "python/bindings.h"
#include "runtime/context.h"

namespace softnpu::python {
namespace {

namespace py = pybind11;

// The engine's method that runs a pass. It is native so that torch.compile finds no frame.
py::object on_this_thread(const py::object& owner, const py::object& run_backward) {
  const auto run = [run_backward](const py::object& self, const py::args& args,
                                  const py::kwargs& kwargs) {
    if (runtime::is_initialized()) {
      compat::keep_backward_on_this_thread();
    }
    return run_backward(self, *args, **kwargs);
  };
  return py::cpp_function(run, py::is_method(owner));
}

const Bindings kBackward([](py::module_& module) { module.def("on_this_thread", on_this_thread); });

}  // namespace
}  // namespace softnpu::python
