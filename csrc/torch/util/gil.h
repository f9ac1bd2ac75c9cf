// Blocking without the GIL, while still answering Ctrl-C.
#pragma once

#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace pgsdk {

// Releases the GIL if this thread holds it, and it is `worthwhile`.
class WithoutGil {
 public:
  explicit WithoutGil(bool worthwhile = true)
      : state_(worthwhile && PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  ~WithoutGil() {
    if (state_ == nullptr) return;
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      // The interpreter is exiting, and ends this daemon thread by unwinding it, which would
      // abort the process. Python 3.14 parks such threads in the same way.
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_;
};

// Runs Python's signal handlers, and throws what they raise. Only the main thread has any.
inline void check_signals() {
  // glibc has gettid() only since 2.30.
  if (syscall(SYS_gettid) != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

}  // namespace pgsdk
