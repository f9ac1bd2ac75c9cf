// Makes and frees the Python object of a Work. pybind11's own way, with its registry of types and
// of instances, takes an eighth of a small allreduce's time.
#pragma once

#include <pybind11/pybind11.h>

#include "torch/work/work.h"

namespace pgsdk {

// Call this once, with Work's class.
void shorten_work_objects(pybind11::handle work_class);
// For a Work that Python has not seen yet.
pybind11::object new_work_object(WorkPointer work);

}  // namespace pgsdk
