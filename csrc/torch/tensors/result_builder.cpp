#include "torch/tensors/result_builder.h"

#include <pybind11/pybind11.h>

namespace pgsdk {

void ResultBuilder::complete(c10::ivalue::Future& future, const std::vector<at::Tensor>& outputs) {
  c10::IValue result;
  std::exception_ptr error;
  try {
    if (const SharedFailure failure = settle()) throw Failure(*failure);
    result = is_object() ? object() : c10::IValue(outputs);
  } catch (const pybind11::error_already_set& raised) {
    // A future may raise its error many times, which pybind11 does not allow.
    const pybind11::gil_scoped_acquire gil;
    error = std::make_exception_ptr(Failure(Cause::kUsage, pybind11::str(raised.value())));
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  error ? future.setError(error) : future.markCompleted(std::move(result));
}

}  // namespace pgsdk
