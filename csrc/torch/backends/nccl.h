#pragma once

#include "torch/backends/adapter.h"

namespace pgsdk::backends {

// For a ProcessGroupNCCL as `pgsdk._backends.nccl` makes it. Needs the GIL.
std::shared_ptr<Adapter> nccl_adapter(const pybind11::object& made, pybind11::handle backend);

}  // namespace pgsdk::backends
