#pragma once

#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "core/common/clock.h"
#include "core/reduce/reducer.h"

namespace pgsdk {

// A method's arguments, straight from Python's fast calling convention. pybind11's own dispatch
// would cost as much as a small allreduce does, and could not say which argument is wrong.
class Arguments {
 public:
  // A lone tensor is not copied, as torch takes the GIL again for each second reference.
  struct TensorList {
    operator at::TensorList() const { return lone != nullptr ? at::TensorList(*lone) : list; }

    const at::Tensor* lone = nullptr;
    std::vector<at::Tensor> list;
  };

  Arguments(const char* method, std::span<const char* const> names, PyObject* const* values,
            Py_ssize_t positional, PyObject* keywords);

  // Whether the call has an options object or a keyword that only torch's overloads know.
  bool in_torch_form() const { return in_torch_form_; }
  bool given(size_t index) const { return values_[index] != nullptr && values_[index] != Py_None; }
  bool is_list(size_t index) const;
  bool is_timedelta(size_t index) const;
  // Whether a send or a recv has just torch's arguments: a list, a peer and a tag.
  bool is_torch_transfer() const { return is_list(0) && has_torch_peer_and_tag(); }
  // Whether there are tensors, and all are meta or fake.
  bool has_no_data() const;

  const at::Tensor& tensor(size_t index) const;
  // One tensor, or a list of them.
  TensorList tensors(size_t index) const;
  int64_t integer(size_t index) const;
  std::optional<int64_t> optional_integer(size_t index) const;
  std::vector<int64_t> splits(size_t index) const;
  bool flag(size_t index) const;
  ReduceOp op(size_t index) const {
    return values_[index] == nullptr ? ReduceOp::kSum : to_op(values_[index]);
  }
  // The same, but it refuses the name "avg" for integers. Only torch's AVG rounds their average.
  ReduceOp op_for(size_t index, at::TensorList tensors) const {
    const ReduceOp chosen = op(index);
    if (chosen == ReduceOp::kAvg && PyUnicode_Check(values_[index])) refuse_integers(tensors);
    return chosen;
  }
  std::optional<Duration> timeout(size_t index) const {
    return given(index) ? std::optional(to_timeout(values_[index])) : std::nullopt;
  }
  const char* name(size_t index) const { return names_[index]; }
  PyObject* raw(size_t index) const { return values_[index]; }
  PyObject* required(size_t index) const;

 private:
  void take_keywords(PyObject* const* values, PyObject* keywords);
  [[noreturn]] void refuse_call(const std::string& what) const;
  bool has_torch_peer_and_tag() const;
  static void refuse_integers(at::TensorList tensors);
  const at::Tensor& to_tensor(size_t index, const char* wanted, PyObject* value) const;
  const at::Tensor& unpack_subclass(size_t index, const char* wanted, PyObject* value) const;
  static ReduceOp to_op(PyObject* value);
  static Duration to_timeout(PyObject* value);
  int64_t to_integer(size_t index, PyObject* value) const;
  [[noreturn]] void wrong_type(size_t index, const char* wanted, PyObject* value) const;

  const char* method_;
  std::span<const char* const> names_;
  std::array<PyObject*, 6> values_{};
  Py_ssize_t positional_;
  bool in_torch_form_ = false;
};

Duration duration_from_seconds(double seconds);

}  // namespace pgsdk
