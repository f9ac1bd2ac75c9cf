// A device for torch whose streams are slow threads, so that a missing wait gives wrong data.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <thread>

namespace {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kDevices = 4;
using Mark = std::shared_future<void>;

class Queue {
 public:
  Queue() {
    std::thread([this] {
      for (std::unique_lock lock(mutex_);; lock.lock()) {
        changed_.wait(lock, [&] { return !kernels_.empty(); });
        auto kernel = std::move(kernels_.front());
        kernels_.pop_front();
        lock.unlock();
        std::this_thread::sleep_for(std::chrono::microseconds(300));
        std::exchange(kernel, {})();
      }
    }).detach();
  }

  Mark push(std::function<void()> body = [] {}) {
    std::packaged_task<void()> kernel(std::move(body));
    Mark mark = kernel.get_future();
    const std::scoped_lock lock(mutex_);
    kernels_.push_back(std::move(kernel));
    changed_.notify_one();
    return mark;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::packaged_task<void()>> kernels_;
};

thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[kDevices] = {};

Queue& queue_of(c10::Stream stream) {
  static auto& queues = *new std::map<std::pair<int, int>, Queue>;
  static auto& mutex = *new std::mutex;
  const std::scoped_lock lock(mutex);
  return queues[{stream.device_index(), stream.id()}];
}

c10::Stream stream_on(c10::Device device) {
  const c10::DeviceIndex index = device.has_index() ? device.index() : current_device;
  return c10::Stream(c10::Stream::UNSAFE, {kType, index}, current_streams[index]);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(current_device, device.index())};
  }
  c10::Stream getStream(c10::Device device) const override { return stream_on(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high) const override {
    static std::atomic<int> count[kDevices][2];
    const int id = 1 + (high ? 32 : 0) + (count[device.index()][high]++ % 32);
    return c10::Stream(c10::Stream::UNSAFE, device, id);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream old = stream_on(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return old;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    queue_of(stream).push().wait();
  }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (*event == nullptr) *event = new Mark;
    *static_cast<Mark*>(*event) = queue_of(stream).push();
  }
  void block(void* event, const c10::Stream& stream) const override {
    queue_of(stream).push([mark = *static_cast<Mark*>(event)] { mark.wait(); });
  }
  bool queryEvent(void* event) const override {
    return static_cast<Mark*>(event)->wait_for(std::chrono::seconds(0)) ==
           std::future_status::ready;
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Mark*>(event);
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
};
const bool hooked = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = std::memset(std::malloc(bytes + 1), 0x7f, bytes);
    return {data, data, std::free, {kType, current_device}};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;

// The same memory as a CPU tensor, whether or not the streams are done with it.
at::Tensor peek(const at::Tensor& tensor) {
  return at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), [kept = tensor.storage()](void*) {},
      at::dtype(tensor.scalar_type()));
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  const auto old = std::exchange(current_device, stream_on(*device).device_index());
  at::Tensor made = at::detail::empty_strided_generic(
      sizes, strides, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
      c10::dtype_or_default(dtype));
  current_device = old;
  return made;
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat>) {
  return empty_strided(sizes, c10::contiguous_strides(sizes), dtype, {}, device, {});
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const Mark done = queue_of(stream_on((to.is_cpu() ? from : to).device()))
                        .push([from = peek(from), to = peek(to)] { to.copy_(from); });
  if (!non_blocking && (from.is_cpu() || to.is_cpu())) done.get();
  return to;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
}

TORCH_LIBRARY(toy, library) { library.def("peek", peek); }

}  // namespace

// Queues a function of Python's as a kernel on the calling thread's current stream.
extern "C" void toy_launch(int device, void (*kernel)()) {
  queue_of(stream_on({kType, static_cast<c10::DeviceIndex>(device)})).push(kernel);
}
