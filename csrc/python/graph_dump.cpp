// NPUGraph.debug_dump: a graph's steps as Python's values, which Python writes as JSON.
#include <pybind11/stl.h>

#include <cmath>

#include "graph/graph.h"
#include "graph/recorded_task.h"
#include "python/bindings.h"
#include "runtime/errors.h"
#include "tensor/storage.h"
#include "tensor/tensors.h"

namespace softnpu::python {
namespace {

namespace py = pybind11;
using namespace py::literals;

// Of its first element, or of a tiled storage.
uintptr_t address_in_dump(const at::Tensor& tensor) {
  const auto start = reinterpret_cast<uintptr_t>(tensor::storage_of(tensor).data());
  if (tensor.numel() == 0 || start == 0) {
    return 0;
  }
  return start + (tensor::is_tiled(tensor) ? 0 : tensor.storage_offset() * tensor.itemsize());
}

py::list dumped_values(c10::ArrayRef<c10::IValue> values) {
  py::list list;
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      const at::Tensor& tensor = value.toTensor();
      list.append(py::dict("sizes"_a = tensor.sizes().vec(),
                           "dtype"_a = c10::getDtypeNames(tensor.scalar_type()).first,
                           "device"_a = tensor.device().str(),
                           "address"_a = address_in_dump(tensor)));
    } else if (value.isList()) {
      list.append(dumped_values(value.toListRef()));
    } else if (value.isInt()) {
      list.append(value.toInt());
    } else if (value.isBool()) {
      list.append(value.toBool());
    } else if (value.isDouble() && std::isfinite(value.toDouble())) {
      list.append(value.toDouble());
    } else {
      list.append(py::none());
    }
  }
  return list;
}

py::dict dumped_step(const device::Command& step) {
  constexpr std::array kKinds = {"task", "record", "wait", "wait for external event",
                                 "reset external event"};
  py::dict dumped("kind"_a = kKinds.at(static_cast<size_t>(step.kind)),
                  "stream"_a = step.stream.index);
  if (step.work == nullptr) {
    dumped["event"] = reinterpret_cast<uintptr_t>(step.signal.get());
    return dumped;
  }
  const auto task = graph::recorded_task(step);
  dumped["operator"] = step.work->describe();
  dumped["arguments"] = task ? dumped_values(task->arguments()) : py::list();
  dumped["results"] = task ? dumped_values(task->results()) : py::list();
  return dumped;
}

void write_dump(const graph::Program& program, const std::string& path) {
  const py::gil_scoped_acquire interpreter;
  py::list steps;
  for (const device::Command& step : program.steps) {
    steps.append(dumped_step(step));
  }
  try {
    py::module_::import("softnpu._base.files").attr("write_json")(path, steps);
  } catch (const py::error_already_set& error) {
    TORCH_CHECK(!error.matches(PyExc_OSError), "debug_dump: cannot write ", path, ": ",
                py::str(error.value()).cast<std::string>(),
                runtime::error_suffix(card::ErrorCode::kValue));
    throw;
  }
}

const Bindings kGraphDump([](py::module_& /*module*/) { graph::set_dump_writer(write_dump); });

}  // namespace
}  // namespace softnpu::python
