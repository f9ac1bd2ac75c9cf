#pragma once

#include "torch/backends/adapter.h"

namespace pgsdk::backends {

// Takes the Python object that describes a backend which has been made. Needs the GIL.
std::shared_ptr<Adapter> make_adapter(const pybind11::object& made);

}  // namespace pgsdk::backends
