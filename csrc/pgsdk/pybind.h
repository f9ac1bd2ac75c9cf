// Turns a C++ backend into a factory that pgsdk takes. Any version of pybind11 will do.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "pgsdk/backend.h"

namespace pgsdk::plugin {

// Keys that only this backend's ranks see. pgsdk deletes them when the group ends.
class Store {
 public:
  explicit Store(pybind11::handle store) : store_(store) {}

  void set(const std::string& key, const std::string& value) const {
    const pybind11::gil_scoped_acquire gil;
    store_.attr("set")(key, pybind11::bytes(value));
  }

  // Waits for the key. Throws after the timeout, or once the group has failed.
  std::string get(const std::string& key) const {
    const pybind11::gil_scoped_acquire gil;
    return store_.attr("get")(key).cast<std::string>();
  }

 private:
  pybind11::handle store_;  // pgsdk keeps it for as long as the backend
};

// pgsdk.BackendContext, with each option as a string.
struct Context {
  Store store;
  int rank;
  int size;
  double timeout;
  std::map<std::string, std::string> options;
  std::vector<int> parent_ranks;
  std::string device;
  std::string host;
};

// Adds the factory `name` to the module. It calls `T(const Context&)`, without the GIL.
template <typename T>
void def_factory(pybind11::module_& module, const char* name) {
  namespace py = pybind11;
  const py::cpp_function make([](const py::object& from) {
    Context context{Store(from.attr("store")),
                    from.attr("rank").cast<int>(),
                    from.attr("size").cast<int>(),
                    from.attr("timeout").cast<double>(),
                    {},
                    from.attr("parent_ranks").cast<std::vector<int>>(),
                    from.attr("device").cast<std::string>(),
                    from.attr("host").cast<std::string>()};
    for (const auto& [key, value] : py::dict(from.attr("options"))) {
      context.options[py::str(key)] = py::str(value);
    }
    std::unique_ptr<Backend> backend;
    {
      const py::gil_scoped_release released;
      backend = std::make_unique<T>(context);
    }
    return py::capsule(backend.release(), kCapsuleName, [](PyObject* capsule) {
      auto* owned = static_cast<Backend*>(PyCapsule_GetPointer(capsule, kCapsuleName));
      const py::gil_scoped_release released;
      delete owned;
    });
  });
  // Unlike a builtin function, a partial can carry attributes.
  const py::object factory = py::module_::import("functools").attr("partial")(make);
  factory.attr("__qualname__") = py::str("{}.{}").format(module.attr("__name__"), name);
  factory.attr("pgsdk_abi_version") = kAbiVersion;
  module.attr(name) = factory;
}

}  // namespace pgsdk::plugin
