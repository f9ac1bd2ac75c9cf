#include "torch/group/call_hook.h"

#include <torch/csrc/utils/pybind.h>

#include <algorithm>

namespace py = pybind11;

namespace pgsdk {

py::object CallHook::callback() const {
  PyObject* const callback = callback_;
  return callback == nullptr ? py::none() : py::reinterpret_borrow<py::object>(callback);
}

void CallHook::set_callback(const py::object& callback) {
  Py_XDECREF(callback_.exchange(callback.is_none() ? nullptr : callback.inc_ref().ptr()));
}

WorkPointer CallHook::before(const Call& call, Membership membership) const {
  if (call.signature.kind != CallKind::kAllreduce)
    return before(call.signature, call.options), WorkPointer();
  if (call.options.staged != nullptr || call.options.factor != nullptr) {
    refuse("inside a Join, an allreduce takes each tensor once, and no PREMUL_SUM.");
  }
  const at::TensorList tensors = call.first.outputs;
  const auto is_plain = [](const at::Tensor& tensor) {
    return tensor.defined() && tensor.is_cpu() && !tensor.is_sparse();
  };
  // Bad arguments must be refused before the callback has sent anything.
  if (Tensors kept; std::ranges::all_of(tensors, is_plain)) make_operation(call, membership, kept);
  return run(call.signature, tensors, call.options);
}

WorkPointer CallHook::run(const Signature& signature, at::TensorList tensors,
                          const CallOptions& options) const {
  const py::gil_scoped_acquire gil;
  const py::object current = callback();
  if (current.is_none()) return {};
  py::object seconds = py::none();
  if (options.timeout)
    seconds = py::float_(std::chrono::duration<double>(*options.timeout).count());
  const std::string_view op = signature.kind == CallKind::kAllreduce ? name_of(signature.op) : "";
  const py::object work = current(name_of(signature.kind), tensors.vec(), op, seconds);
  return work.is_none() ? WorkPointer() : work.cast<WorkPointer>();
}

}  // namespace pgsdk
