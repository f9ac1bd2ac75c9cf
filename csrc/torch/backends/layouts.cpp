#include "torch/backends/layouts.h"

#include <mutex>
#include <set>

#include "torch/tensors/tensors.h"

namespace pgsdk::backends {
namespace {

constexpr uintptr_t kPastAllMemory = uintptr_t{1} << 62U;
constexpr unsigned kStorageBits = 42;

// Ranks compare dtypes by name, so putting the device in the name has them compare that too.
DType dtype_on_device(const at::Tensor& tensor) {
  DType dtype = dtype_of(tensor.scalar_type());
  if (tensor.is_cpu()) return dtype;
  struct Names {
    std::mutex mutex;
    std::set<std::string> known;
  };
  static Names& names = *new Names;  // It is never destroyed, as threads may outlive destructors.
  const std::string device = c10::DeviceTypeName(tensor.device().type(), true);
  const std::scoped_lock lock(names.mutex);
  dtype.name = *names.known.insert(device + " " + std::string(dtype.name)).first;
  return dtype;
}

}  // namespace

Array layout_of(const at::Tensor& tensor) {
  check_plain_memory(tensor);
  if (tensor.numel() == 0) return {nullptr, dtype_on_device(tensor), tensor.sizes()};
  return {tensor.is_meta() ? nullptr : tensor.mutable_data_ptr(), dtype_on_device(tensor),
          tensor.sizes(), tensor.is_contiguous() ? at::IntArrayRef() : tensor.strides()};
}

Array Layouts::input(const at::Tensor& tensor) {
  Array array = layout_of(tensor);
  if (!tensor.is_meta() || array.bytes == 0) return array;
  const auto [entry, added] =
      meta_storages_.try_emplace(tensor.storage().unsafeGetStorageImpl(), meta_storages_.size());
  const uintptr_t address = kPastAllMemory + (entry->second << kStorageBits) +
                            (tensor.storage_offset() * tensor.itemsize());
  array.data = reinterpret_cast<std::byte*>(address);  // NOLINT(*-int-to-ptr): never followed
  return array;
}

Array Layouts::output(const at::Tensor& tensor) {
  Array array = input(tensor);
  if (tensor.is_conj() || tensor.is_neg()) refuse_unresolved_output();
  return array;
}

}  // namespace pgsdk::backends
