// A device for torch, with CUDA's rules for streams, contexts and cached memory.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include "streams.h"

namespace toy {

std::atomic<int64_t> allocated_bytes[kMaxDevices];
thread_local int event_queries = 0;

void touch_current_device() { has_context[current_device] = true; }

// Each method touches the devices that torch's guard for CUDA does.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kMaxDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override {
    uncheckedSetDevice(device);
    touch_current_device();
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device old = getDevice();
    if (device != old) setDevice(device);
    return old;
  }

  c10::Stream getStream(c10::Device device) const override { return stream_on(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high) const override {
    return pool_stream(device, high);
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return pool_stream(device, priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream old = stream_on(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return old;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    queue_of(stream).push().wait();
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    std::vector<Mark> marks;
    std::unique_lock lock(queues_mutex);
    for (auto& [key, queue] : queues) {
      if (key.first == device) marks.push_back(queue.push());
    }
    lock.unlock();
    for (const Mark& mark : marks) mark.wait();
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    record_stream(memory, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    touch_current_device();
    if (*event == nullptr) *event = new Mark;
    *static_cast<Mark*>(*event) = queue_of(stream).push();
  }
  void block(void* event, const c10::Stream& stream) const override {
    touch_current_device();
    queue_of(stream).wait_for(*static_cast<Mark*>(event));
  }
  bool queryEvent(void* event) const override {
    touch_current_device();
    ++event_queries;
    return has_passed(*static_cast<Mark*>(event));
  }
  void synchronizeEvent(void* event) const override { static_cast<Mark*>(event)->wait(); }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    touch_current_device();
    delete static_cast<Mark*>(event);
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// A caching allocator gives a freed block to the next tensor on the block's own stream. When this
// one could do so, it has that stream fill the block with garbage instead, and never uses it again.
struct Allocator final : c10::Allocator {
  struct Block {
    void* data;
    size_t bytes;
    c10::Stream stream;
    std::vector<c10::Stream> recorded;
    std::vector<Mark> last_uses;  // On the recorded streams, once it has been freed.
  };
  static inline auto& mutex = *new std::mutex;
  static inline auto& freed = *new std::vector<Block>;

  c10::DataPtr allocate(size_t bytes) override {
    const c10::Stream stream = stream_on(kType);
    Queue& queue = queue_of(stream);
    const std::scoped_lock lock(mutex);
    std::erase_if(freed, [&](const Block& block) {
      if (block.stream != stream || !std::ranges::all_of(block.last_uses, has_passed)) return false;
      queue.push([block] { std::memset(block.data, 0x7f, block.bytes); });
      return true;
    });
    void* data = std::malloc(bytes + 1);
    TORCH_CHECK(data != nullptr, "out of memory");
    std::memset(data, 0x7f, bytes);
    allocated_bytes[current_device] += bytes;
    return {data, new Block{data, bytes, stream}, release, stream.device()};
  }

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    allocated_bytes[block->stream.device_index()] -= block->bytes;
    const std::scoped_lock lock(mutex);
    for (const c10::Stream each : block->recorded)
      block->last_uses.push_back(queue_of(each).push());
    freed.push_back(*block);
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;
const c10::AllocatorRegisterer<kType> registered(&allocator);

void record_stream(const c10::DataPtr& memory, c10::Stream stream) {
  auto* block = static_cast<Allocator::Block*>(memory.get_context());
  if (block == nullptr) return;
  const std::scoped_lock lock(Allocator::mutex);
  block->recorded.push_back(stream);
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr memory = allocator.allocate(bytes);
  queue_of(stream_on(storage.device()))
      .launch([to = memory.get(), from = storage.data(), kept = std::min(bytes, storage.nbytes())] {
        std::memcpy(to, from, kept);
      });
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return has_context[device]; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};
const bool hooked = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  const c10::DeviceGuard guard(stream_on(*device).device());
  return at::detail::empty_strided_generic(sizes, strides, &allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat>) {
  return empty_strided(sizes, c10::contiguous_strides(sizes), dtype, {}, device, {});
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef sizes,
                         std::optional<at::MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  return tensor;
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const Mark done = queue_of(stream_on((to.is_cpu() ? from : to).device()))
                        .launch([from = peek(from), to = peek(to)] { to.copy_(from); });
  if (!non_blocking && (from.is_cpu() || to.is_cpu())) done.wait();
  return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
  return copy_from(from, to.resize_(from.sizes()), false);
}

void record_stream_of(at::Tensor& tensor, c10::Stream stream) {
  record_stream(tensor.storage().data_ptr(), stream);
}

// The index of the argument that an operator writes and returns, if there is just one.
std::optional<size_t> written_argument(const c10::FunctionSchema& schema) {
  if (schema.returns().size() != 1) return std::nullopt;
  const c10::AliasInfo* result = schema.returns()[0].alias_info();
  for (size_t i = 0; result != nullptr && result->isWrite() && i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* argument = schema.arguments()[i].alias_info();
    if (argument != nullptr && argument->isWrite()) return i;
  }
  return std::nullopt;
}

// Runs the CPU's operator as a kernel. If only that knows the result's shape, the caller waits.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const std::optional<size_t> written = written_argument(op.schema());
  const at::Tensor result =
      written ? torch::jit::peek(*stack, *written, count).toTensor() : at::Tensor();
  // An output with one element or none may yet be resized.
  if (!written || result.numel() < 2) return at::native::cpu_fallback(op, stack);
  torch::jit::Stack arguments = torch::jit::pop(*stack, count);
  for (c10::IValue& each : arguments) {
    if (each.isTensor() && each.toTensor().is_privateuseone()) each = peek(each.toTensor());
    if (!each.isTensorList()) continue;
    std::vector<at::Tensor> tensors = each.toTensorVector();
    for (at::Tensor& tensor : tensors) tensor = peek(tensor);
    each = tensors;
  }
  queue_of(stream_on(result.device())).launch([op, arguments]() {
    torch::jit::Stack copy = arguments;
    op.callBoxed(&copy);
  });
  stack->emplace_back(result);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("record_stream", record_stream_of);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

}  // namespace toy
