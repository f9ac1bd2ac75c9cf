#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>

#include "core/bootstrap/group_bootstrap.h"

namespace pgsdk {

// It keeps duplicates of the listeners' descriptors. The GIL makes it safe for threads.
inline pybind11::class_<GroupBootstrap> bind_mesh(pybind11::module_& module) {
  using Fields = std::tuple<std::string, std::string, int, int>;
  const auto root = [](int tcp, int local, std::string key, const std::vector<Fields>& members,
                       int rank) {
    std::vector<Contact> contacts;
    contacts.reserve(members.size());
    for (const auto& [name, address, port, host] : members) {
      contacts.push_back({name, address, port, host});
    }
    return GroupBootstrap(
        ConnectionManager::create(Descriptor::duplicate(tcp), Descriptor::duplicate(local),
                                  std::move(key), std::move(contacts), rank),
        static_cast<int>(members.size()));
  };
  const auto derive = [](const GroupBootstrap& parent, const std::string& digest,
                         std::vector<int> seats) {
    GroupId id{};
    digest.copy(id.data(), id.size());
    return parent.derive(id, std::move(seats));
  };
  return pybind11::class_<GroupBootstrap>(module, "GroupBootstrap")
      .def(pybind11::init(root))
      .def("derive", derive)
      .def("missing", &GroupBootstrap::missing)
      .def("fileno", &GroupBootstrap::doorbell)
      .def("close", &GroupBootstrap::close);
}

}  // namespace pgsdk
