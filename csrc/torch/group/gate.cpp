#include "torch/group/gate.h"

#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <cctype>

#include "core/collectives/collective.h"

namespace py = pybind11;

namespace pgsdk {

py::object Gate::keeper() const {
  PyObject* const keeper = keeper_;
  return keeper == nullptr ? py::none() : py::reinterpret_borrow<py::object>(keeper);
}

void Gate::set_keeper(const py::object& keeper) {
  Py_XDECREF(keeper_.exchange(keeper.is_none() ? nullptr : keeper.inc_ref().ptr()));
}

WorkPointer Gate::allreduce(Place place, at::TensorList tensors, ReduceOp op,
                            Timeout timeout) const {
  const auto is_plain = [](const at::Tensor& tensor) {
    return tensor.defined() && tensor.is_cpu() && !tensor.is_sparse();
  };
  if (std::ranges::all_of(tensors, is_plain)) {
    Tensors kept;  // bad arguments are refused before the keeper has sent anything
    Collective(place).allreduce(kept.outputs(tensors), op);
  }
  return call("allreduce", tensors, name_of(op), timeout);
}

void Gate::ask(c10d::OpType type, Timeout timeout) const {
  using c10d::OpType;
  if (c10d::isP2POp(type) || type == OpType::ALLREDUCE || type == OpType::_ALLREDUCE_SPARSE) return;
  std::string name = type == OpType::UNKNOWN ? "agree" : c10d::opTypeToString(type);
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  call(name.substr(0, name.find("_base")), {}, "", timeout);
}

WorkPointer Gate::call(std::string_view name, at::TensorList tensors, std::string_view op,
                       Timeout timeout) const {
  const py::gil_scoped_acquire gil;
  const py::object current = keeper();
  if (current.is_none()) return {};
  py::object seconds = py::none();
  if (timeout) seconds = py::float_(std::chrono::duration<double>(*timeout).count());
  const py::object work = current(name, tensors.vec(), op, seconds);
  return work.is_none() ? WorkPointer() : work.cast<WorkPointer>();
}

}  // namespace pgsdk
