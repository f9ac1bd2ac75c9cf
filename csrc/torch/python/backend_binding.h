#pragma once

#include <pybind11/pybind11.h>

namespace pgsdk::backends {

// Adds the dispatcher and its Work to the module, which must have Session and Work already.
void bind(pybind11::module_& module);

}  // namespace pgsdk::backends
