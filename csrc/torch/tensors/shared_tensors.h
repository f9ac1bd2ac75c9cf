// Tensors in memory that peers on this host read without a copy.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/runtime/communicator.h"

namespace pgsdk {

// Like torch.empty. A tensor that is too small for a zero-copy read gets ordinary memory.
at::Tensor shared_empty(Communicator& communicator, at::IntArrayRef shape, at::ScalarType dtype);

// From now on, this thread's new CPU tensors are as from `shared_empty`, for as long as `pool`
// lives. Returns the pool that they came from until now. The first call wraps torch's allocator,
// for good, as storages keep pointers to it.
std::weak_ptr<RegionPool> allocate_from(std::weak_ptr<RegionPool> pool);

void free_shared_memory(void* data);
const Region* region_at(const void* data);

// Null for ordinary memory.
inline const Region* region_of(const c10::DataPtr& memory) {
  return memory.get_deleter() == free_shared_memory ? region_at(memory.get_context()) : nullptr;
}

}  // namespace pgsdk
