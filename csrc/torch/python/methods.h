#pragma once

#include <pybind11/pybind11.h>

#include "core/common/failure.h"

namespace pgsdk {

// The methods that run once for each operation, added to the classes that pybind11 has made.
void add_group_methods(pybind11::handle group_class);
void add_prepared_methods(pybind11::handle prepared_class);
void add_work_methods(pybind11::handle work_class);

pybind11::object python_error(const Failure& failure);

}  // namespace pgsdk
