#include "runtime/context.h"
#include "runtime/event_time.h"

#include <pybind11/stl.h>
#include <unistd.h>

#include <csignal>

#include "base/interruption.h"
#include "device/memory/usage_file.h"
#include "kernels/neon.h"
#include "python/bindings.h"
#include "runtime/errors.h"
#include "runtime/runtime.h"

namespace softnpu::python {
namespace {

namespace py = pybind11;
using namespace py::literals;

py::dict settings_in_force() {
  const device::Settings& settings = device::settings();
  return py::dict(
      "chip"_a = settings.chip_name, "soc_version"_a = settings.chip->code,
      "cube_cores"_a = settings.chip->cube_cores, "vector_cores"_a = settings.chip->vector_cores,
      "l2_size"_a = settings.chip->l2_size, "memory"_a = settings.memory,
      "bfloat16"_a = settings.chip->series->has_bfloat16, "inf_nan"_a = settings.inf_nan,
      "devices"_a = runtime::device_count(), "rules"_a = settings.card_rules ? "card" : "off",
      "isa"_a = kernels::name_of(settings.isa));
}

struct KeyboardInterrupt final : torch::PyTorchError, Interrupted {
  PyObject* python_type() override { return PyExc_KeyboardInterrupt; }
};

// A handler of the program's own waits until the call is over: it could use the very group or
// stream that the call is in the middle of.
void raise_if_interrupted() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) {
    return;
  }
  const py::gil_scoped_acquire held;
  // The module `signal` is written in Python, and to enter it would run the handlers.
  const auto signals =
      py::reinterpret_steal<py::object>(PyImport_GetModule(py::str("_signal").ptr()));
  if (signals && signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler")) &&
      PyOS_InterruptOccurred() != 0) {
    throw KeyboardInterrupt();
  }
}

const Bindings kErrors([](py::module_& module) {
  set_interrupt_check(raise_if_interrupted);
  module.def("error_suffix",
             [](int code) { return runtime::error_suffix(runtime::ErrorCode{code}); });
  module.def("warn", runtime::warn, Warns());
  module.def("warn_once", runtime::warn_once, Warns());
});

const Bindings kDevices([](py::module_& module) {
  module.def("settings", settings_in_force);
  module.def("visible_devices", device::read_visible_devices);
  module.def("initialize", runtime::ensure_initialized);
  module.def("is_initialized", runtime::is_initialized);
  module.def("is_in_bad_fork", runtime::is_in_bad_fork);
  module.def("device_count", runtime::device_count);
  module.def("current_device", runtime::current_device);
  module.def("set_device", [](c10::DeviceIndex device) {
    runtime::set_current_device(runtime::checked_index({c10::kPrivateUse1, device}));
    device::publish_usage(runtime::current_device(), 0);
  });
  module.def("synchronize_device", runtime::synchronize_device, Waits());
  module.def("sync_debug_mode", [] { return static_cast<int>(runtime::sync_debug_mode()); });
  module.def("set_sync_debug_mode",
             [](int mode) { runtime::set_sync_debug_mode(runtime::SyncDebugMode{mode}); });
});

// Python passes a stream as its device and its id, both checked.
const Bindings kStreams([](py::module_& module) {
  module.def("current_stream",
             [](c10::DeviceIndex device) { return runtime::current_place(device).stream.index; });
  module.def("stream_handle", [](int device, int stream) {
    const c10::Stream named = runtime::to_stream({device, stream});
    return runtime::instance().streams.handle(runtime::checked_stream(named));
  });
  module.def("external_stream", [](int device, uint64_t handle) {
    const device::StreamId stream = runtime::instance().streams.from_handle(device, handle);
    return std::pair(stream.device, stream.index);
  });
  module.def("is_high_priority",
             [](int stream) { return device::Streams::is_high_priority({0, stream}); });
  module.def("event_time", [](uintptr_t handle) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return runtime::time_of(*reinterpret_cast<const device::Event*>(handle));
  });
  module.def("sleep", [](int64_t nanoseconds) {
    runtime::instance().streams.sleep(runtime::current_place(runtime::current_device()).stream,
                                      nanoseconds);
  });
});

}  // namespace
}  // namespace softnpu::python
