#include "torch/python/observer.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <array>

#include "core/reduce/instruction_set.h"
#include "torch/group/session.h"
#include "torch/python/methods.h"
#include "torch/util/gil.h"

namespace py = pybind11;

namespace pgsdk {
namespace {

// It stays with the communicator that its session had when it was made.
struct Observer {
  std::shared_ptr<Communicator> communicator;
};

void subscribe(Observer& self, const std::function<void(const std::string&)>& before, bool ends) {
  EventQueue::Before call;
  if (before) call = [before](const Record& record) { before(to_json(record)); };
  self.communicator->events().subscribe(std::move(call), ends);
}

py::list take_events(Observer& self) {
  static constexpr std::array kKinds = {"ended", "failed", "shrunk", "closed"};
  const std::vector<EventQueue::Event> events = [&] {
    const WithoutGil released;
    return self.communicator->events().take();
  }();
  py::list taken;
  for (const EventQueue::Event& event : events) {
    const py::object detail =
        event.failure ? python_error(*event.failure) : py::str(to_json(event.record));
    taken.append(py::make_tuple(kKinds.at(static_cast<size_t>(event.kind)), detail, event.missed));
  }
  return taken;
}

}  // namespace

void bind_observer(py::module_& module) {
  module.attr("MAX_RECORDS") = FlightRecorder::kMaxCapacity;
  module.attr("STATUS_VERSION") = kStatusVersion;
  module.def("instruction_set", [] {
    static constexpr std::array kNames = {"baseline", "AVX2", "AVX-512"};
    return kNames.at(static_cast<size_t>(best_instruction_set()));
  });
  py::class_<Observer>(module, "Observer")
      .def(py::init([](const Session& session, std::string identity, std::optional<size_t> kept) {
        Observer observer{session.communicator()};
        observer.communicator->configure_recorder(std::move(identity),
                                                  kept.value_or(FlightRecorder::kDefaultCapacity));
        return observer;
      }))
      .def("rank_and_size",
           [](const Observer& self) {
             const Membership membership = self.communicator->membership();
             return std::pair(membership.rank, membership.size);
           })
      .def("status", [](Observer& self,
                        size_t records) { return py::bytes(self.communicator->status(records)); })
      .def("subscribe", subscribe)
      .def("take_events", take_events)
      .def("finish", [](Observer& self) { self.communicator->events().finish(); })
      .def("flush", [](Observer& self) {
        const WithoutGil released;
        self.communicator->events().flush(kNever, check_signals);
      });
}

}  // namespace pgsdk
