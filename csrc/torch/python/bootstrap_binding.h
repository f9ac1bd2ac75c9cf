// What pgsdk/_rendezvous uses of the core. The GIL makes these objects safe for threads.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "core/bootstrap/group_bootstrap.h"
#include "torch/python/arguments.h"
#include "torch/python/inspection.h"
#include "torch/util/gil.h"

namespace pgsdk {

// Python's share of a connection manager, which it gives up at a time of its own choosing.
struct ManagerHandle {
  ConnectionManager& get() const {
    if (!manager) throw Failure(Cause::kClosed, "the group has been closed.");
    return *manager;
  }

  std::shared_ptr<ConnectionManager> manager;
};

// Waits for the channels and for `event_fd`, which may be negative. Returns the indices of the
// channels that can make progress. A signal ends the wait, so Python can handle it.
inline std::vector<size_t> wait_for_channels(const std::vector<const Channel*>& channels,
                                             int event_fd, double seconds) {
  std::vector<pollfd> events{{event_fd, POLLIN, 0}};
  std::vector<std::pair<size_t, TimePoint>> armed;  // Where its events end, and when it is due.
  TimePoint until = Clock::now() + duration_from_seconds(seconds);
  for (const Channel* channel : channels) {
    const TimePoint due = channel->arm(events);
    armed.emplace_back(events.size(), due);
    until = std::min(until, due);
  }
  {
    const WithoutGil released;
    sleep_on(events, until);
  }
  std::vector<size_t> ready;
  const TimePoint now = Clock::now();
  for (size_t index = 0, event = 1; index < armed.size(); ++index) {
    bool woken = now >= armed[index].second;
    for (; event < armed[index].first; ++event) woken |= events[event].revents != 0;
    if (woken) ready.push_back(index);
  }
  return ready;
}

inline void bind_channel(pybind11::module_& module) {
  namespace py = pybind11;
  py::register_exception<ChannelError>(module, "ChannelError", PyExc_ConnectionError);
  module.def("wait_for_channels", wait_for_channels);
  module.def("check_listener", [](std::string name, std::string address, int port, double seconds) {
    const WithoutGil released;
    const bool local = address.empty();
    return check_listener({std::move(name), std::move(address), port}, local,
                          duration_from_seconds(seconds));
  });
  py::enum_<Purpose>(module, "Purpose")
      .value("CHANNEL", Purpose::kChannel)
      .value("STATUS", Purpose::kStatus)
      .value("STACKS", Purpose::kStacks);
  const auto connect = [](std::string key, const std::string& name,
                          const std::vector<std::string>& addresses, int port, Purpose purpose) {
    std::deque<Contact> candidates;
    for (const std::string& address : addresses) candidates.push_back({name, address, port});
    return std::make_unique<Channel>(std::move(key), std::move(candidates), purpose);
  };
  py::class_<Channel>(module, "Channel")
      .def(py::init(connect))
      .def("send", &Channel::send)
      .def("receive",
           [](Channel& self, size_t max_bytes) -> py::object {
             if (const auto message = self.receive(max_bytes)) return py::bytes(*message);
             return py::none();
           })
      .def("address", &Channel::address)
      .def("authenticated", &Channel::authenticated)
      .def("close", &Channel::close);
}

inline pybind11::class_<GroupBootstrap> bind_bootstrap(pybind11::module_& module) {
  namespace py = pybind11;
  bind_channel(module);
  using Fields = std::tuple<std::string, std::string, int, int, int, std::vector<std::string>>;
  const auto make_root = [](const ManagerHandle& self, std::string key,
                            const std::vector<Fields>& members, int rank) {
    std::vector<Contact> contacts;
    contacts.reserve(members.size());
    for (const auto& [name, address, port, host, numa_node, streams] : members) {
      contacts.push_back({name, address, port, host, numa_node, streams});
    }
    self.get().set_members(std::move(key), std::move(contacts), rank);
    return GroupBootstrap(self.manager, static_cast<int>(members.size()));
  };
  py::class_<ManagerHandle>(module, "ConnectionManager")
      .def(py::init([](std::string name, const std::vector<std::string>& addresses) {
        auto manager = ConnectionManager::create(std::move(name), addresses);
        manager->set_stacks(python_stacks());
        return ManagerHandle{std::move(manager)};
      }))
      .def("port", [](const ManagerHandle& self) { return self.get().port(); })
      .def("accept_channels",
           [](const ManagerHandle& self, std::string key, size_t expected) {
             return self.get().accept_channels(std::move(key), expected);
           })
      .def("take_channels", [](const ManagerHandle& self) { return self.get().take_channels(); })
      .def("refuse_channels",
           [](const ManagerHandle& self) {
             if (self.manager) self.manager->refuse_channels();
           })
      .def("make_root", make_root)
      .def("close", [](ManagerHandle& self) { self.manager.reset(); });

  const auto derive = [](const GroupBootstrap& parent, const std::string& digest,
                         std::vector<int> root_ranks) {
    GroupId id{};
    digest.copy(id.data(), id.size());
    return parent.derive(id, std::move(root_ranks));
  };
  return py::class_<GroupBootstrap>(module, "GroupBootstrap")
      .def("derive", derive)
      .def("missing", &GroupBootstrap::missing)
      .def("event_fd", &GroupBootstrap::event_fd)
      .def("close", &GroupBootstrap::close);
}

}  // namespace pgsdk
