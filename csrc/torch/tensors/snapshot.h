#pragma once

#include <ATen/core/Tensor.h>

#include <bit>
#include <vector>

#include "torch/tensors/shared_tensors.h"

namespace pgsdk {

// Where the elements of some dense tensors lay at one moment. The tensors and those storages must
// outlive it. It is one flat list of words, so that hundreds of tensors are quick to compare.
class Snapshot {
 public:
  void add(const at::Tensor& tensor) {
    tensors_.push_back(tensor.unsafeGetTensorImpl());
    all_words(*tensors_.back(), [&](uint64_t word) { return words_.push_back(word), true; });
  }

  [[gnu::flatten]] bool is_current() const {
    const uint64_t* next = words_.data();
    const auto is_same = [&](uint64_t word) { return word == *next++; };
    return std::ranges::all_of(tensors_, [&](auto* tensor) { return all_words(*tensor, is_same); });
  }

 private:
  template <typename Take>
  static bool all_words(const c10::TensorImpl& tensor, const Take& take) {
    const auto take_address = [&](const void* at) { return take(std::bit_cast<uintptr_t>(at)); };
    c10::StorageImpl* const storage = tensor.unsafe_storage().unsafeGetStorageImpl();
    const c10::DataPtr& memory = storage->_mutable_data_ptr_no_checks();
    const at::IntArrayRef sizes = tensor.sizes();
    const at::IntArrayRef strides = tensor.strides();
    // A lazy clone changes only the context, and then shares the memory.
    bool same = take(tensor.key_set().raw_repr()) && take(tensor.storage_offset()) &&
                take((sizes.size() << 8U) + static_cast<size_t>(tensor.dtype().toScalarType())) &&
                take_address(storage) && take(storage->nbytes()) && take_address(memory.get()) &&
                take_address(memory.get_context()) && take_address(region_of(memory));
    for (size_t d = 0; same && d < sizes.size(); ++d) same = take(sizes[d]) && take(strides[d]);
    return same;
  }

  std::vector<const c10::TensorImpl*> tensors_;
  std::vector<uint64_t> words_;
};

}  // namespace pgsdk
