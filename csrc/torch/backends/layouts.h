#pragma once

#include <unordered_map>

#include "torch/tensors/call.h"

namespace pgsdk::backends {

// Where a tensor lies, on whatever device. The address must never be followed.
Array layout_of(const at::Tensor& tensor);

// Shows the tensors of one call to the core, which then refuses, compares and describes the call
// exactly as it would for the native backend. The operation must not move any data.
class Layouts {
 public:
  Array input(const at::Tensor& tensor);
  Array output(const at::Tensor& tensor);

 private:
  // Meta tensors have no addresses, so each of their storages gets a range that no memory has.
  std::unordered_map<const void*, uintptr_t> meta_storages_;
};

}  // namespace pgsdk::backends
