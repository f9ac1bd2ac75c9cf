#include "torch/tensors/shared_tensors.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <system_error>

#include "core/transport/chunks.h"
#include "torch/tensors/storage_pins.h"

namespace pgsdk {
namespace {

void free_block(void* block) {
  free_once_unpinned(block, [](void* unpinned) {
    const std::unique_ptr<RegionPool::Block> owned(static_cast<RegionPool::Block*>(unpinned));
  });
}

}  // namespace

at::Tensor shared_empty(Communicator& communicator, at::IntArrayRef shape, at::ScalarType dtype) {
  const size_t bytes = at::detail::computeStorageNbytesContiguous(shape, c10::elementSize(dtype));
  const std::shared_ptr<RegionPool> pool = communicator.pool();
  if (bytes < kMinExposedBytes) return at::detail::empty_cpu(shape, dtype);
  std::unique_ptr<RegionPool::Block> block;
  try {
    block = pool->allocate(bytes);
  } catch (const std::system_error& error) {
    refuse("cannot get " + std::to_string(bytes) + " bytes of shared memory: " + error.what() +
           ".");
  }
  void* data = block->data();
  // A resize moves it to ordinary memory.
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes,
                       c10::DataPtr(data, block.release(), free_block, at::kCPU),
                       c10::GetCPUAllocator(), true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

const Region* region_of(const c10::Storage& storage) {
  const auto* block = storage.data_ptr().cast_context<RegionPool::Block>(free_block);
  return block != nullptr ? block->region() : nullptr;
}

}  // namespace pgsdk
