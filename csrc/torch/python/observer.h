#pragma once

#include <pybind11/pybind11.h>

namespace pgsdk {

// Binds a communicator's flight recorder and event queue.
void bind_observer(pybind11::module_& module);

}  // namespace pgsdk
