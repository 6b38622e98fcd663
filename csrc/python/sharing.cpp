#include "tensor/sharing.h"

#include <torch/csrc/DynamicTypes.h>

#include "device/memory/shared_pages.h"
#include "python/bindings.h"

namespace softnpu::python {
namespace {

namespace py = pybind11;
using device::SharedFile;

const Bindings kSharing([](py::module_& module) {
  module.def("lend", [](py::handle storage) {
    TORCH_CHECK_TYPE(torch::isStorage(storage.ptr()), "lend takes a storage");
    const tensor::Loan loan = tensor::lend(torch::createStorage(storage.ptr()));
    return py::make_tuple(py::bytes(loan.handle), loan.address, loan.nbytes, loan.slot);
  });
  module.def("take_loan", [](const py::bytes& handle, int64_t address, int64_t nbytes, int64_t slot,
                             c10::DeviceIndex device) {
    const tensor::Loan loan{handle, address, nbytes, slot};
    return py::reinterpret_steal<py::object>(
        torch::createPyObject(tensor::take_loan(loan, device)));
  });
  module.def("collect_loans", tensor::collect_loans);

  py::class_<SharedFile, std::shared_ptr<SharedFile>>(module, "SharedFile")
      .def_static("own", [] { return SharedFile::own(); })
      .def_static("open", [](const py::bytes& handle) { return SharedFile::open(handle); })
      .def_static("new_slot", SharedFile::new_slot)
      .def_property_readonly("handle",
                             [](const SharedFile& file) { return py::bytes(file.handle()); })
      .def("read", &SharedFile::read)
      .def("write", &SharedFile::write);
});

}  // namespace
}  // namespace softnpu::python
