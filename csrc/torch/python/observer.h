#pragma once

#include <pybind11/pybind11.h>

namespace pgsdk {

// Python's way to a communicator's journal and tap, which pgsdk/_trace builds on.
void bind_observer(pybind11::module_& module);

}  // namespace pgsdk
