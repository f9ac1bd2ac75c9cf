#include "torch/python/inspection.h"

#include <dlfcn.h>
#include <pybind11/stl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <future>
#include <memory>
#include <optional>
#include <tuple>

#include "core/common/descriptor.h"
#include "core/common/roster.h"
#include "core/common/thread.h"

namespace py = pybind11;

namespace pgsdk {
namespace {

// A thread that runs bytecode gives the GIL up within 5 ms of being asked.
constexpr Duration kTimeForGil = std::chrono::seconds(1);

// A file in memory, which shows in /proc/PID/fd under its label.
class MemoryFile {
 public:
  explicit MemoryFile(const std::string& label) {
    const auto no_fork = hold_off_fork();
    file_.emplace(checked(memfd_create(label.c_str(), MFD_CLOEXEC), "making a file in memory"));
  }

  int fd() const { return file_ ? file_->get() : -1; }
  void close() { file_.reset(); }

  void append(std::string_view text) const {
    while (!text.empty()) {
      const auto written = static_cast<int>(write(fd(), text.data(), text.size()));
      text.remove_prefix(checked(written, "writing a file in memory"));
    }
  }

  std::string contents() const {
    std::string text(std::max<off_t>(lseek(fd(), 0, SEEK_CUR), 0), '\0');
    text.resize(std::max<ssize_t>(pread(fd(), text.data(), text.size(), 0), 0));
    return text;
  }

 private:
  std::optional<Descriptor> file_;
};

// `dump_traceback` is faulthandler's, which runs no bytecode and so keeps the GIL throughout.
std::string dump_with_gil(PyObject* dump_traceback) {
  const MemoryFile file("pgsdk-stacks");
  if (Py_IsInitialized() == 0) return {};
  try {
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_XDECREF(PyObject_CallFunction(dump_traceback, "ii", file.fd(), 1));
    PyErr_Clear();
    PyGILState_Release(state);
  } catch (...) {
    while (true) pause();  // The interpreter is exiting, as in `~WithoutGil`.
  }
  return file.contents();
}

// Only for when a thread has long refused to give the GIL up, as no stack changes meanwhile. This
// is what faulthandler's own watchdog calls. Python 3.11 and 3.12 export it.
std::string dump_without_gil() {
  using Dump = const char* (*)(int, PyInterpreterState*, PyThreadState*);
  const auto dump = reinterpret_cast<Dump>(dlsym(RTLD_DEFAULT, "_Py_DumpTracebackThreads"));
  if (dump == nullptr || Py_IsInitialized() == 0) return {};
  const MemoryFile file("pgsdk-stacks");
  dump(file.fd(), PyInterpreterState_Main(), nullptr);
  return file.contents();
}

// Nothing can end a wait for the GIL, so that gets a thread of its own, and at most one.
class StackReader {
 public:
  // The reference is never dropped, as that would need the GIL. Its module keeps it alive anyway.
  StackReader()
      : dump_traceback_(py::object(py::module_::import("faulthandler").attr("dump_traceback"))
                            .release()
                            .ptr()) {}

  std::string read() {
    const std::scoped_lock lock(mutex_);
    if (!dump_.valid() || ready_within(Duration())) {
      const auto task = std::make_shared<std::packaged_task<std::string(PyObject*)>>(dump_with_gil);
      dump_ = task->get_future();
      start_thread("pgsdk-stacks", [task, dump = dump_traceback_] { (*task)(dump); }).detach();
    }
    return ready_within(kTimeForGil) ? dump_.get() : dump_without_gil();
  }

 private:
  bool ready_within(Duration time) const {
    return dump_.wait_for(time) == std::future_status::ready;
  }

  PyObject* const dump_traceback_;
  std::mutex mutex_;
  std::future<std::string> dump_;
};

}  // namespace

std::function<std::string()> python_stacks() {
  return [reader = std::make_shared<StackReader>()] { return reader->read(); };
}

void bind_inspection(py::module_& module) {
  using Fields = std::tuple<int, int, std::string>;
  py::class_<Roster>(module, "Roster")
      .def(py::init([](std::string group, const std::vector<Fields>& members) {
        Roster roster(std::move(group));
        for (const auto& [root_rank, job_rank, process] : members) {
          roster.members.push_back({root_rank, job_rank, process});
        }
        return roster;
      }))
      .def("legend",
           [](const Roster& self, const std::vector<int>& ranks) { return self.legend(ranks); });
  py::class_<MemoryFile>(module, "MemoryFile")
      .def(py::init<std::string>())
      .def("append", &MemoryFile::append)
      .def("close", &MemoryFile::close);
}

}  // namespace pgsdk
