#include "torch/tensors/tensors.h"

#include <ATen/EmptyTensor.h>

#include <string>

#include "core/common/failure.h"
#include "core/memory/overlap.h"
#include "torch/tensors/input_kernels.h"
#include "torch/tensors/shared_tensors.h"

namespace pgsdk {
namespace {

bool is_dense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized();
}

void check_backed(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  const auto needed = [&] {
    if (tensor.is_contiguous())
      return (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
    return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                            tensor.storage_offset());
  };
  const bool backed = tensor.has_storage() && storage.device_type() == tensor.device().type() &&
                      (storage.data() != nullptr || tensor.is_meta()) &&
                      storage.nbytes() >= needed();
  if (!backed) {
    refuse(
        "a tensor has no memory of its own: it wraps another, as a DTensor does, or its storage "
        "was freed. Pass the plain tensor that holds the data.");
  }
}

LocalWork& made_on_demand(std::unique_ptr<LocalWork>& work) {
  if (!work) work = std::make_unique<LocalWork>();
  return *work;
}

}  // namespace

void refuse_two_devices(at::Device first, at::Device second) {
  refuse("the tensors of one call must be on one device, but got \"" + first.str() + "\" and \"" +
         second.str() + "\".");
}

void refuse_unresolved_output() {
  refuse("an output is a conjugated or negated view. Call resolve_conj() or resolve_neg().");
}

void check_plain_memory(const at::Tensor& tensor) {
  if (!tensor.defined()) refuse("a tensor is undefined.");
  if (!is_dense(tensor)) {
    refuse(
        "sparse, nested and quantized tensors are not supported, except for an allreduce of one "
        "sparse COO tensor. Pass a dense tensor.");
  }
  if (tensor.numel() > 0) check_backed(tensor);
}

// The tensor's memory as it is, whatever its conjugate and negative bits say.
Array Tensors::view(const at::Tensor& tensor) {
  check_plain_memory(tensor);
  if (!tensor.is_cpu()) refuse_two_devices(at::kCPU, tensor.device());
  const DType& dtype = dtype_of(tensor.scalar_type());
  if (tensor.numel() == 0) return {nullptr, dtype, tensor.sizes()};
  Array array(nullptr, dtype, tensor.sizes(),
              tensor.is_contiguous() ? at::IntArrayRef() : tensor.strides());
  bind(array, tensor);
  return array;
}

Array Tensors::written_view(const at::Tensor& tensor) {
  Array array = view(tensor);
  if (tensor.is_conj() || tensor.is_neg()) refuse_unresolved_output();
  return array;
}

// Returns true if the array has moved.
bool Tensors::bind(Array& array, const at::Tensor& tensor) {
  // An input needs this too, as a lazy clone's memory would otherwise move at its next use.
  void* data = tensor.mutable_data_ptr();
  storages_.push_back(tensor.unsafeGetTensorImpl()->unsafe_storage());
  array.region = region_of(storages_.back().data_ptr());
  return std::exchange(array.data, static_cast<std::byte*>(data)) != data;
}

bool Tensors::is_plain(const at::Tensor& tensor) {
  // Any other key marks a device, a layout, a conjugate or negative bit, or a subclass, which would
  // answer further questions by running Python code.
  static constexpr c10::DispatchKeySet kIgnored({c10::DispatchKey::AutogradCPU,
                                                 c10::DispatchKey::ADInplaceOrView,
                                                 c10::DispatchKey::AutocastCPU});
  return (tensor.key_set() | kIgnored) == (c10::DispatchKeySet(c10::DispatchKey::CPU) | kIgnored) &&
         tensor.is_contiguous();
}

bool Tensors::fits(const Array& array, const at::Tensor& tensor) {
  return is_plain(tensor) && array.bytes > 0 && array.contiguous() &&
         array.dtype.name.data() == dtype_of(tensor.scalar_type()).name.data() &&
         std::ranges::equal(array.shape, tensor.sizes());
}

bool Tensors::rebind(const Sides& sides, at::TensorList outputs, at::TensorList inputs) {
  bool moved = false;
  for (size_t i = 0; i < outputs.size(); ++i) {
    check_backed(outputs[i]);
    outputs_.push_back(outputs[i]);
    moved |= bind(sides.outputs[i], outputs[i]);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_backed(inputs[i]);
    moved |= bind(sides.inputs[i], inputs[i]);
  }
  return moved;
}

bool Tensors::still_backs(const at::Tensor& tensor, const Array& array) {
  const size_t end = (tensor.storage_offset() * tensor.itemsize()) + bytes_spanned(array);
  return array.bytes == 0 ||
         (tensor.storage().nbytes() >= end && tensor.const_data_ptr() == array.data);
}

Array Tensors::scaled_input(const at::Tensor& tensor, std::optional<double> by) {
  Array array = view(tensor);
  if (!by && !tensor.is_conj() && !tensor.is_neg()) return array;
  LocalWork& work = made_on_demand(before);
  const Array& staged = work.allocate(array.dtype, array.shape);
  work.add({std::move(array)}, staged, resolving_kernel(tensor, by.value_or(1)));
  return staged;
}

Array Tensors::output(const at::Tensor& tensor) {
  outputs_.push_back(tensor);
  return written_view(tensor);
}

void Tensors::scale(at::TensorList tensors, double by) {
  for (const at::Tensor& tensor : tensors) {
    const Array array = written_view(tensor);
    made_on_demand(before).add({array}, array, resolving_kernel(tensor, by));
  }
}

void Tensors::add_copies(const Staged& staged) {
  const auto add = [&](const LocalCopy& copy, std::unique_ptr<LocalWork>& to) {
    Arrays sources;
    for (const at::Tensor& source : copy.sources)
      sources.push_back(scaled_input(source, std::nullopt));
    Array target = written_view(copy.target);
    for (const Array& source : sources) {
      if (source.dtype == target.dtype && source.bytes == target.bytes) continue;
      refuse("the tensors must have one dtype and size, but got " + source.describe() + " and " +
             target.describe() + ".");
    }
    LocalWork::Kernel kernel;
    if (sources.size() > 1) kernel = Reducer(target.dtype, copy.op);
    made_on_demand(to).add(std::move(sources), std::move(target), std::move(kernel));
  };
  for (const LocalCopy& copy : staged.before) add(copy, before);
  for (const LocalCopy& copy : staged.after) add(copy, after);
  if (!staged.results.empty()) outputs_.assign(staged.results.begin(), staged.results.end());
}

void Tensors::pin() {
  pins_.reserve(storages_.size());
  for (const c10::Storage& storage : storages_) {
    pins_.push_back(pin_memory(storage, region_of(storage.data_ptr()) != nullptr));
  }
}

bool Tensors::unpin() noexcept {
  bool freed = false;
  for (const Pin pin : pins_) freed |= pgsdk::unpin(pin);
  pins_.clear();
  return freed;
}

void Tensors::notify(const SharedFailure& failure) {
  if (notified_.exchange(true)) return;
  try {
    if (failure) return future->setError(std::make_exception_ptr(*failure));
    if (builder) return builder->complete(*future, results());
    future->markCompleted(vote != nullptr ? c10::IValue(vote->agreed) : c10::IValue(results()));
  } catch (const std::exception&) {
    if (!future->completed()) future->setError(std::current_exception());
  }
}

}  // namespace pgsdk
