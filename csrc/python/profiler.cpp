#include <map>
#include <unordered_map>

#include "profiler/recorder.h"
#include "python/bindings.h"

namespace softnpu::python {
namespace {

namespace py = pybind11;
using namespace py::literals;

std::string utf8(const py::handle& text) {
  return text.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
}

// Tells the recorder of one thread's Python calls: all of them, or only those of modules.
class CallTracer {
 public:
  CallTracer(bool all_calls, py::object module_call)
      : all_calls_(all_calls), module_call_(std::move(module_call)) {}

  // `module_call` is the code that every call of an nn.Module runs.
  static void install(bool all_calls, py::object module_call) {
    auto* tracer = new CallTracer(all_calls, std::move(module_call));
    const py::capsule owner(tracer, [](void* owned) { delete static_cast<CallTracer*>(owned); });
    tracer->enter_from_outermost(py::handle(reinterpret_cast<PyObject*>(PyEval_GetFrame())));
    PyEval_SetProfile(on_event, owner.ptr());
  }

 private:
  void enter_from_outermost(py::handle innermost) {
    std::vector<py::object> frames;
    for (auto frame = py::reinterpret_borrow<py::object>(innermost); frame && !frame.is_none();
         frame = frame.attr("f_back")) {
      frames.push_back(frame);
    }
    for (; !frames.empty(); frames.pop_back()) {
      pass_on(frames.back(), PyTrace_CALL);
    }
  }

  static int on_event(PyObject* owner, PyFrameObject* frame, int event, PyObject* /*argument*/) {
    if (event != PyTrace_CALL && event != PyTrace_RETURN) {
      return 0;
    }
    try {
      auto* tracer = static_cast<CallTracer*>(PyCapsule_GetPointer(owner, nullptr));
      if (!tracer->pass_on(reinterpret_cast<PyObject*>(frame), event)) {
        PyEval_SetProfile(nullptr, nullptr);
      }
      return 0;
    } catch (py::error_already_set& error) {
      error.restore();
      return -1;
    }
  }

  bool pass_on(py::handle frame, int event) {
    const auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(
        PyFrame_GetCode(reinterpret_cast<PyFrameObject*>(frame.ptr()))));
    const bool is_module = code.is(module_call_);
    if (!is_module && !all_calls_) {
      return true;
    }
    if (event == PyTrace_RETURN) {
      return profiler::leave_call();
    }
    return profiler::enter_call(is_module ? module_name(frame) : function_name(code));
  }

  const std::string& function_name(const py::object& code) {
    auto& [kept, name] = functions_[code.ptr()];
    if (!kept) {
      name = utf8(code.attr("co_filename")) + '(' +
             std::to_string(code.attr("co_firstlineno").cast<int>()) +
             "): " + utf8(code.attr("co_name"));
      kept = code;
    }
    return name;
  }

  // Modules are not kept alive, so an address names one only together with its class.
  const std::string& module_name(py::handle frame) {
    const py::object module = frame.attr("f_locals")["self"];
    const std::string type = Py_TYPE(module.ptr())->tp_name;
    auto& instances = modules_[type];
    std::string& name = instances[module.ptr()];
    if (name.empty()) {
      name = "nn.Module: " + type + '_' + std::to_string(instances.size() - 1);
    }
    return name;
  }

  bool all_calls_;
  py::object module_call_;
  std::unordered_map<PyObject*, std::pair<py::object, std::string>> functions_;
  std::map<std::string, std::unordered_map<PyObject*, std::string>> modules_;
};

// A range's name may come from C++, in any encoding.
py::str text(const std::string& bytes) {
  return py::reinterpret_steal<py::str>(
      PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace"));
}

// The fields are in the order of the tuples in torch_npu/profiler/_recording.py.
py::dict to_dict(const profiler::Recording& recording) {
  py::list scopes;
  for (const profiler::Scope& scope : recording.scopes) {
    scopes.append(py::make_tuple(text(scope.name), scope.is_python, scope.thread, scope.start,
                                 scope.end, scope.parent, scope.caller, scope.sequence,
                                 scope.forward_thread, scope.inputs.shapes, scope.inputs.dtypes));
  }
  py::list tasks;
  for (const profiler::Work& work : recording.work) {
    const card::KernelLabel label = card::label_of(work.op, work.route, work.with_scalar);
    tasks.append(py::make_tuple(label.name, label.type, label.core, work.device, work.stream,
                                work.start, work.end, work.launcher, work.inputs.shapes,
                                work.inputs.dtypes, work.inputs.formats, work.outputs.shapes,
                                work.outputs.dtypes, work.outputs.formats));
  }
  py::list memory;
  for (const profiler::MemoryChange& change : recording.memory) {
    memory.append(py::make_tuple(change.time, change.device, change.address, change.size,
                                 change.allocated, change.reserved, change.active, change.stream,
                                 change.scope));
  }
  return py::dict("start"_a = recording.start, "end"_a = recording.end,
                  "to_epoch"_a = recording.to_epoch, "scopes"_a = scopes, "tasks"_a = tasks,
                  "memory"_a = memory);
}

const Bindings kProfiler([](py::module_& module) {
  module.def("start_recording", [](bool tasks, bool memory) {
    profiler::start(profiler::Client::kTorchNpu, {tasks, memory});
  });
  py::class_<profiler::Recording>(module, "Recording").def("to_dict", to_dict);
  module.def("stop_recording", [] { return profiler::stop(profiler::Client::kTorchNpu); });
  module.def("record_thread", profiler::watch_thread);
  module.def("stop_recording_thread", profiler::leave_thread);
  module.def("record_python_calls", CallTracer::install);
});

}  // namespace
}  // namespace softnpu::python
