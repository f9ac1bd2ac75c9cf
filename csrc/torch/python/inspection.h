// What a process offers to `python -m pgsdk inspect`, beside the status of its groups.
#pragma once

#include <pybind11/pybind11.h>

#include <functional>
#include <string>

namespace pgsdk {

// Makes a function that gives the Python stacks of all threads, in faulthandler's format, or
// nothing if they cannot be read. Making it needs the GIL. Calling and destroying it do not.
std::function<std::string()> python_stacks();

void bind_inspection(pybind11::module_& module);

}  // namespace pgsdk
