#include "torch/python/work_object.h"

#include <torch/csrc/utils/pybind.h>

#include <new>

#include "torch/work/work_cache.h"

namespace pgsdk {
namespace {

// Set when the module is loaded, unless the class has a dictionary, which only pybind11 may free.
PyTypeObject* plain_work_type = nullptr;
destructor general_dealloc = nullptr;

void dealloc_work(PyObject* self) {
  auto* instance = reinterpret_cast<pybind11::detail::instance*>(self);
  if (Py_TYPE(self) != plain_work_type || instance->simple_instance_registered ||
      !instance->simple_holder_constructed || instance->weakrefs != nullptr ||
      instance->has_patients || PyErr_Occurred() != nullptr) {
    return general_dealloc(self);
  }
  auto* holder = reinterpret_cast<WorkPointer*>(&instance->simple_value_holder[1]);
  WorkCache::drop(std::move(*holder));
  std::destroy_at(holder);
  plain_work_type->tp_free(self);
  Py_DECREF(plain_work_type);
}

}  // namespace

void shorten_work_objects(pybind11::handle work_class) {
  auto* type = reinterpret_cast<PyTypeObject*>(work_class.ptr());
  if (PyType_IS_GC(type) || type->tp_dictoffset != 0) return;
  plain_work_type = type;
  general_dealloc = std::exchange(type->tp_dealloc, dealloc_work);
}

pybind11::object new_work_object(WorkPointer work) {
  // A Work that is held elsewhere may come to Python again, and must then be the same object.
  if (plain_work_type == nullptr || work.use_count() > 1) return pybind11::cast(std::move(work));
  PyObject* self = plain_work_type->tp_alloc(plain_work_type, 0);
  if (self == nullptr) throw pybind11::error_already_set();
  auto* instance = reinterpret_cast<pybind11::detail::instance*>(self);
  instance->owned = instance->simple_layout = instance->simple_holder_constructed = true;
  instance->simple_value_holder[0] = work.get();
  new (static_cast<void*>(&instance->simple_value_holder[1])) WorkPointer(std::move(work));
  return pybind11::reinterpret_steal<pybind11::object>(self);
}

}  // namespace pgsdk
