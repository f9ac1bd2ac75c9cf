// Calling Python from the library's own threads, which may outlive the interpreter.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>
#include <unistd.h>

#include <stdexcept>
#include <utility>

namespace pgsdk {

// A Python object that any thread may call or drop, without the GIL.
class PyHandle {
 public:
  explicit PyHandle(pybind11::object object) : object_(object.release().ptr()) {}
  PyHandle(const PyHandle&) = delete;
  PyHandle& operator=(const PyHandle&) = delete;

  ~PyHandle() {
    if (Py_IsInitialized() == 0) return;
    const Gil gil;
    surviving_exit([&] { Py_DECREF(object_); });
  }

  // Gives `use(method(values...))`, with the GIL. Python's exceptions become runtime_errors.
  template <typename Use, typename... Values>
  auto call(const char* method, const Use& use, const Values&... values) const {
    const Gil gil;
    try {
      const pybind11::object function = pybind11::handle(object_).attr(method);
      const pybind11::tuple arguments = pybind11::make_tuple(values...);
      PyObject* result = nullptr;
      surviving_exit([&] { result = PyObject_CallObject(function.ptr(), arguments.ptr()); });
      if (result == nullptr) throw pybind11::error_already_set();
      return use(pybind11::reinterpret_steal<pybind11::object>(result));
    } catch (const pybind11::error_already_set& error) {
      throw std::runtime_error(error.what());
    }
  }

  void call(const char* method) const {
    call(method, [](const pybind11::object&) {});
  }

 private:
  // An exiting interpreter ends a thread by unwinding it, which would abort the process.
  template <typename Action>
  static void surviving_exit(const Action& action) {
    try {
      action();
    } catch (...) {
      while (true) pause();
    }
  }

  class Gil {
   public:
    Gil() {
      while (Py_IsInitialized() == 0) pause();
      surviving_exit([&] { state_ = PyGILState_Ensure(); });
    }
    Gil(const Gil&) = delete;
    Gil& operator=(const Gil&) = delete;
    ~Gil() { PyGILState_Release(state_); }

   private:
    PyGILState_STATE state_{};
  };

  PyObject* object_;
};

}  // namespace pgsdk
