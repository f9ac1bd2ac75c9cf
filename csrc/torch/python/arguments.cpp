#include "torch/python/arguments.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <cctype>
#include <string>
#include <string_view>

#include "core/common/failure.h"
#include "torch/group/call_forms.h"

namespace py = pybind11;

namespace pgsdk {
namespace {

constexpr double kPlainSeconds = 1e6;  // Up to here, a timeout needs no more checks.

bool is_torch_keyword(PyObject* keyword) {
  static constexpr std::array kKeywords = {"opts",         "tensors",        "output_tensor",
                                           "input_tensor", "output_tensors", "input_tensors",
                                           "dstRank",      "srcRank"};
  return std::ranges::any_of(kKeywords, [&](const char* name) {
    return PyUnicode_CompareWithASCIIString(keyword, name) == 0;
  });
}

bool has_type_ending(PyObject* value, std::string_view ending) {
  return std::string_view(Py_TYPE(value)->tp_name).ends_with(ending);
}

bool is_sequence(PyObject* value) { return PyList_Check(value) || PyTuple_Check(value); }

std::span<PyObject* const> items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence))};
}

std::string quoted(PyObject* value) { return py::repr(value).cast<std::string>().substr(0, 80); }

std::optional<ReduceOp> op_named(std::string_view name) {
  const auto blank = [](char message) { return std::isspace(static_cast<uint8_t>(message)) != 0; };
  while (!name.empty() && blank(name.front())) name.remove_prefix(1);
  while (!name.empty() && blank(name.back())) name.remove_suffix(1);
  const auto lower = [](char message) { return std::tolower(static_cast<uint8_t>(message)); };
  for (int index = 0; index < kReduceOpCount; ++index) {
    const auto op = static_cast<ReduceOp>(index);
    if (std::ranges::equal(name, name_of(op), {}, lower)) return op;
  }
  return std::nullopt;
}

}  // namespace

Duration duration_from_seconds(double seconds) {
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
}

Arguments::Arguments(const char* method, std::span<const char* const> names,
                     PyObject* const* values, Py_ssize_t positional, PyObject* keywords)
    : method_(method), names_(names), positional_(positional) {
  if (std::cmp_greater(positional, names.size())) refuse_call("too many arguments");
  for (Py_ssize_t i = 0; i < positional; ++i) values_[i] = values[i];
  in_torch_form_ = positional > 0 && !PyLong_CheckExact(values[positional - 1]) &&
                   !THPVariable_CheckExact(values[positional - 1]) &&
                   has_type_ending(values[positional - 1], "Options");
  if (keywords != nullptr) take_keywords(values + positional, keywords);
}

void Arguments::take_keywords(PyObject* const* values, PyObject* keywords) {
  for (PyObject* keyword : items_of(keywords)) {
    PyObject* value = *values++;
    const auto name = std::ranges::find_if(names_, [&](const char* candidate) {
      return PyUnicode_CompareWithASCIIString(keyword, candidate) == 0;
    });
    if (name == names_.end()) {
      if (!is_torch_keyword(keyword)) refuse_call("the unknown argument " + quoted(keyword));
      in_torch_form_ = true;
    } else if (std::exchange(values_[name - names_.begin()], value) != nullptr) {
      refuse_call("two values for " + quoted(keyword));
    }
  }
}

void Arguments::refuse_call(const std::string& what) const {
  throw py::type_error(std::string(method_) + "() got " + what);
}

PyObject* Arguments::required(size_t index) const {
  if (values_[index] != nullptr) return values_[index];
  throw py::type_error(std::string(method_) + "() is missing the argument '" + names_[index] + "'");
}

void Arguments::wrong_type(size_t index, const char* wanted, PyObject* value) const {
  refuse(std::string(names_[index]) + " must be " + wanted + ", not " + Py_TYPE(value)->tp_name +
         ".");
}

bool Arguments::is_list(size_t index) const { return given(index) && is_sequence(values_[index]); }

bool Arguments::is_timedelta(size_t index) const {
  return given(index) && has_type_ending(values_[index], "timedelta");
}

bool Arguments::has_torch_peer_and_tag() const {
  if (positional_ < 2 || !given(1) || !given(2) || values_[3] != nullptr) return false;
  return std::in_range<int>(integer(1)) && std::in_range<int>(integer(2));
}

bool Arguments::has_no_data() const {
  bool any = false;
  for (PyObject* const& value : values_) {
    if (value == nullptr) continue;
    for (PyObject* item : is_sequence(value) ? items_of(value) : std::span(&value, 1)) {
      if (!THPVariable_Check(item)) continue;
      const c10::Storage& storage =
          THPVariable_Unpack(item).unsafeGetTensorImpl()->unsafe_storage();
      if (!storage || storage.device_type() != at::kMeta) return false;
      any = true;
    }
  }
  return any;
}

void Arguments::refuse_integers(at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.is_sparse() || !c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/false))
      continue;
    refuse("op \"avg\" is not defined for " + std::string(dtype_of(tensor.scalar_type()).name) +
           ". Convert the tensor first, or pass torch's ReduceOp.AVG to round toward zero.");
  }
}

inline const at::Tensor& Arguments::to_tensor(size_t index, const char* wanted,
                                              PyObject* value) const {
  return THPVariable_CheckExact(value) ? THPVariable_Unpack(value)
                                       : unpack_subclass(index, wanted, value);
}

const at::Tensor& Arguments::unpack_subclass(size_t index, const char* wanted,
                                             PyObject* value) const {
  if (!THPVariable_Check(value)) wrong_type(index, wanted, value);
  if (!has_type_ending(value, "AsyncCollectiveTensor")) return THPVariable_Unpack(value);
  // The result of a functional collective is waited for by any use. It keeps `elem` alive.
  const py::handle pending(value);
  pending.attr("trigger_wait")();
  return to_tensor(index, wanted, pending.attr("elem").ptr());
}

const at::Tensor& Arguments::tensor(size_t index) const {
  return to_tensor(index, "a tensor", required(index));
}

Arguments::TensorList Arguments::tensors(size_t index) const {
  PyObject* value = required(index);
  constexpr const char* kWanted = "a tensor or a list of tensors";
  if (!is_sequence(value)) return {&to_tensor(index, kWanted, value), {}};
  TensorList tensors;
  tensors.list.reserve(items_of(value).size());
  // It goes by index, as a wait lets other threads change the list.
  for (size_t i = 0; i < items_of(value).size(); ++i) {
    const auto item = py::reinterpret_borrow<py::object>(items_of(value)[i]);
    tensors.list.push_back(to_tensor(index, kWanted, item.ptr()));
  }
  return tensors;
}

int64_t Arguments::to_integer(size_t index, PyObject* value) const {
  const Py_ssize_t number = PyBool_Check(value) ? -1 : PyNumber_AsSsize_t(value, nullptr);
  if (PyBool_Check(value) || (number == -1 && PyErr_Occurred() != nullptr)) {
    PyErr_Clear();
    wrong_type(index, "an integer", value);
  }
  return number;
}

int64_t Arguments::integer(size_t index) const { return to_integer(index, required(index)); }

std::optional<int64_t> Arguments::optional_integer(size_t index) const {
  return given(index) ? std::optional(integer(index)) : std::nullopt;
}

std::vector<int64_t> Arguments::splits(size_t index) const {
  std::vector<int64_t> splits;
  if (!given(index)) return splits;
  if (!is_list(index)) wrong_type(index, "a list of integers", values_[index]);
  // It goes over a copy, as converting an item may run code that changes a list.
  for (const py::handle item : py::tuple(py::reinterpret_borrow<py::object>(values_[index]))) {
    splits.push_back(to_integer(index, item.ptr()));
  }
  return splits;
}

bool Arguments::flag(size_t index) const {
  PyObject* value = required(index);
  if (!PyBool_Check(value)) wrong_type(index, "True or False", value);
  return value == Py_True;
}

ReduceOp Arguments::to_op(PyObject* value) {
  const py::handle handle(value);
  if (PyUnicode_Check(value)) {
    Py_ssize_t length = 0;
    const char* name = PyUnicode_AsUTF8AndSize(value, &length);
    if (name == nullptr) throw py::error_already_set();
    if (const auto op = op_named({name, static_cast<size_t>(length)})) return *op;
  } else if (py::isinstance<c10d::ReduceOp::RedOpType>(handle)) {
    return reduce_op_from_torch(handle.cast<c10d::ReduceOp::RedOpType>());
  } else if (py::isinstance<c10d::ReduceOp>(handle)) {
    return reduce_op_from_torch(handle.cast<c10d::ReduceOp>());
  }
  refuse("op must be sum, avg, product, min, max, band, bor, bxor or a torch ReduceOp, not " +
         quoted(value) + ".");
}

Duration Arguments::to_timeout(PyObject* value) {
  if (PyFloat_CheckExact(value) || PyLong_CheckExact(value)) {
    const double seconds = PyFloat_AsDouble(value);
    if (seconds > 0 && seconds < kPlainSeconds) return duration_from_seconds(seconds);
    PyErr_Clear();
  }
  const py::object to_seconds = py::module_::import("pgsdk._common.deadline").attr("to_seconds");
  return duration_from_seconds(to_seconds(py::handle(value)).cast<double>());
}

}  // namespace pgsdk
