// The toy device's bindings. torch's headers take most of the time, so it is built as one unit.
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "device.cpp"
#include "nccl.cpp"

namespace py = pybind11;

PYBIND11_MODULE(_toy_device, module) {
  using namespace toy;
  module.def("peek", peek);
  module.def("launch", [](c10::Device device, py::object kernel) {
    queue_of(stream_on(device)).launch([kernel = kernel.release()] {
      const py::gil_scoped_acquire gil;
      py::reinterpret_steal<py::object>(kernel)();
    });
  });
  module.def("sleep", [](double seconds) {
    queue_of(stream_on(kType)).launch([seconds] { std::this_thread::sleep_for(seconds * 1s); });
  });
  module.def("has_context", [](int device) { return has_context[device].load(); });
  module.def("memory_allocated", [](int device) { return allocated_bytes[device].load(); });
  module.def("event_queries", [] { return event_queries; });

  py::class_<Nccl, c10d::Backend, c10::intrusive_ptr<Nccl>>(module, "Nccl")
      .def(py::init<c10::intrusive_ptr<c10d::Store>, int, int, bool>());
  module.def("take_calls", take_calls);
  module.def("open_communicators", [] { return open_communicators.load(); });
  module.def("unfinished_aborts", [] { return unfinished_aborts.load(); });
  module.def("die_while_connecting", [] { dies_while_connecting = true; });
  module.def("fail_network", fail_network);
}
