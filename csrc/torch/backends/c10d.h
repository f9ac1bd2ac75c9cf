#pragma once

#include "torch/backends/adapter.h"

namespace pgsdk::backends {

// Null unless `backend` is a Backend or a ProcessGroup of c10d. Needs the GIL.
std::shared_ptr<Adapter> c10d_adapter(const pybind11::object& made, pybind11::handle backend);

}  // namespace pgsdk::backends
