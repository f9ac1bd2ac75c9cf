#include "torch/python/backend_binding.h"

#include "pgsdk/backend.h"
#include "torch/backends/backend_work.h"
#include "torch/group/session.h"
#include "torch/python/arguments.h"

namespace py = pybind11;

namespace pgsdk::backends {

void bind(py::module_& module) {
  module.attr("ABI_VERSION") = plugin::kAbiVersion;
  const py::class_<BackendWork, Work, c10::intrusive_ptr<BackendWork>> work(module, "BackendWork");

  using Routes = std::vector<std::tuple<std::string, std::string, bool>>;
  py::class_<Dispatcher, std::shared_ptr<Dispatcher>>(module, "Dispatcher")
      .def(py::init(
          [](Session& session, std::string name, const Routes& listed, py::object factory) {
            Dispatcher::Routes routes;
            for (const auto& [device, backend, checked] : listed) {
              routes[at::Device(device).type()] = {backend, checked};
            }
            auto dispatcher = std::make_shared<Dispatcher>(session.communicator(), std::move(name),
                                                           std::move(routes), std::move(factory));
            session.dispatch_with(dispatcher);
            return dispatcher;
          }))
      .def("has_pending", [](Dispatcher& self) { return self.table().unfinished() > 0; })
      .def("has_threads",
           [](Dispatcher& self) { return self.table().threads(self.table().lock()) > 0; })
      .def("retire",
           [](Dispatcher& self) {
             const WithoutGil released;
             self.retire();
           })
      .def("close", [](Dispatcher& self, std::optional<double> patience) {
        const WithoutGil released;
        self.close(patience ? std::optional(duration_from_seconds(*patience)) : std::nullopt);
      });
}

}  // namespace pgsdk::backends
