#include <torch/version.h>

#include <vector>

#include "python/bindings.h"

namespace softnpu::python {
namespace {

std::vector<void (*)(pybind11::module_&)>& all_bindings() {
  static std::vector<void (*)(pybind11::module_&)> all;
  return all;
}

}  // namespace

Bindings::Bindings(void (*add)(pybind11::module_&)) { all_bindings().push_back(add); }

}  // namespace softnpu::python

PYBIND11_MODULE(_native, module) {
  // softnpu/_base/installation.py finds this text in the file, before it dares to load it.
  module.doc() = "SoftNPU's core, built for PyTorch " TORCH_VERSION ".";
  pybind11::module_::import("softnpu._tables");  // it binds the class of the settings
  for (const auto add : softnpu::python::all_bindings()) {
    add(module);
  }
}
