#pragma once

#include <ATen/core/ivalue.h>

#include <vector>

#include "core/protocol/operation.h"

namespace pgsdk {

// Turns the objects that an operation has received into its result. It is used only after the
// operation has succeeded, from any thread but the progress thread. Thread-safe.
class ResultBuilder {
 public:
  ResultBuilder() = default;
  ResultBuilder(const ResultBuilder&) = delete;
  ResultBuilder& operator=(const ResultBuilder&) = delete;
  virtual ~ResultBuilder() = default;

  // Writes the outputs, the first time that it is called. Returns null unless that failed.
  virtual SharedFailure settle() { return nullptr; }
  // Whether the result is a Python object, and not the output tensors.
  virtual bool is_object() const { return false; }
  // That object. Throws what rebuilding it throws.
  virtual c10::IValue object() { return {}; }
  // Gives the future the result, or the error that making it ends in.
  void complete(c10::ivalue::Future& future, const std::vector<at::Tensor>& outputs);
};

}  // namespace pgsdk
