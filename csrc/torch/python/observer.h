#pragma once

#include <pybind11/pybind11.h>

namespace pgsdk {

// Python's way to a communicator's flight recorder and event queue, which pgsdk/_trace builds on.
void bind_observer(pybind11::module_& module);

}  // namespace pgsdk
