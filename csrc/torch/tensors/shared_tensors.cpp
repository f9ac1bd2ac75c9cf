#include "torch/tensors/shared_tensors.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <system_error>
#include <unordered_map>

#include "core/transport/chunks.h"
#include "torch/tensors/storage_pins.h"

namespace pgsdk {
namespace {

// torch frees some memory by its address alone, so blocks are found by that. The lock against forks
// guards the map. It is never destroyed, as tensors may be freed after the static destructors.
std::unordered_map<const void*, std::unique_ptr<RegionPool::Block>>& blocks() {
  static auto& all = *new std::unordered_map<const void*, std::unique_ptr<RegionPool::Block>>;
  return all;
}

c10::DataPtr allocate_shared(RegionPool& pool, size_t bytes) {
  std::unique_ptr<RegionPool::Block> block = pool.allocate(bytes);
  void* const data = block->data();
  const auto no_fork = hold_off_fork();
  blocks()[data] = std::move(block);
  return {data, data, free_shared_memory, at::kCPU};
}

// Returns false if `data` is ordinary memory.
bool free_block(void* data) {
  auto no_fork = hold_off_fork();
  const auto entry = blocks().extract(data);
  no_fork.unlock();  // The block takes its pool's lock as it goes.
  return !entry.empty();
}

struct ThreadsPool {
  std::weak_ptr<RegionPool> pool;
  uint32_t generation = 0;  // A forked child must not use its parent's pool.
};
thread_local ThreadsPool threads_pool;

class SharingAllocator final : public c10::Allocator {
 public:
  static void install() { [[maybe_unused]] static const auto& installed = *new SharingAllocator; }

  c10::DataPtr allocate(size_t bytes) override {
    const std::shared_ptr<RegionPool> pool =
        bytes >= kMinExposedBytes ? threads_pool.pool.lock() : nullptr;
    try {
      if (pool && threads_pool.generation == fork_generation())
        return allocate_shared(*pool, bytes);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): ordinary memory will do
    }
    return wrapped_->allocate(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override {
    if (wrapped_->raw_deleter() == nullptr) return nullptr;
    return [](void* data) {
      if (!free_block(data)) wrapped_->raw_deallocate(data);
    };
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    wrapped_->copy_data(to, from, bytes);
  }

 private:
  SharingAllocator() {
    wrapped_ = c10::GetCPUAllocator();
    c10::SetCPUAllocator(this);
  }

  static inline c10::Allocator* wrapped_ = nullptr;
};

}  // namespace

void free_shared_memory(void* data) {
  free_once_unpinned(data, [](void* unpinned) { free_block(unpinned); });
}

const Region* region_at(const void* data) {
  const auto no_fork = hold_off_fork();
  return blocks().at(data)->region();
}

std::weak_ptr<RegionPool> allocate_from(std::weak_ptr<RegionPool> pool) {
  SharingAllocator::install();
  const ThreadsPool previous = std::exchange(threads_pool, {std::move(pool), fork_generation()});
  return previous.generation == fork_generation() ? previous.pool : std::weak_ptr<RegionPool>();
}

at::Tensor shared_empty(Communicator& communicator, at::IntArrayRef shape, at::ScalarType dtype) {
  const size_t bytes = at::detail::computeStorageNbytesContiguous(shape, c10::elementSize(dtype));
  const std::shared_ptr<RegionPool> pool = communicator.pool();
  if (bytes < kMinExposedBytes) return at::detail::empty_cpu(shape, dtype);
  c10::DataPtr memory;
  try {
    memory = allocate_shared(*pool, bytes);
  } catch (const std::system_error& error) {
    refuse("cannot get " + std::to_string(bytes) + " bytes of shared memory: " + error.what() +
           ".");
  }
  // A resize moves it to ordinary memory.
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, std::move(memory),
                       c10::GetCPUAllocator(), true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  return tensor;
}

}  // namespace pgsdk
