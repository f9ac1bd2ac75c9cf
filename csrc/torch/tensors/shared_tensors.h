// Tensors in memory that peers on this host read without a copy.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/runtime/communicator.h"

namespace pgsdk {

// Like torch.empty. A tensor that is too small for a zero-copy read gets ordinary memory.
at::Tensor shared_empty(Communicator& communicator, at::IntArrayRef shape, at::ScalarType dtype);

// Null for ordinary memory.
const Region* region_of(const c10::Storage& storage);

}  // namespace pgsdk
