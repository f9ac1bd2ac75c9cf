// The toy device's streams, which are slow threads, so that a missing wait gives wrong data.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <thread>

namespace toy {

using namespace std::chrono_literals;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr int kMaxDevices = 4;
using Mark = std::shared_future<void>;

inline bool has_passed(const Mark& mark) { return mark.wait_for(0s) == std::future_status::ready; }

class Queue {
 public:
  Queue() { std::thread(&Queue::serve, this).detach(); }

  Mark launch(std::function<void()> kernel) {
    return push([kernel = std::move(kernel)] {
      std::this_thread::sleep_for(300us);
      kernel();
    });
  }

  Mark push(std::function<void()> body = [] {}) {
    const std::scoped_lock lock(mutex_);
    changed_.notify_one();
    return entries_.emplace_back(std::move(body), std::promise<void>()).second.get_future();
  }

  void wait_for(const Mark& mark) {
    push([mark] { mark.wait(); });
  }

 private:
  void serve() {
    pthread_setname_np(pthread_self(), "toy-stream");
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      changed_.wait(lock, [&] { return !entries_.empty(); });
      auto entry = std::move(entries_.front());
      entries_.pop_front();
      lock.unlock();
      std::exchange(entry.first, {})();
      entry.second.set_value();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::pair<std::function<void()>, std::promise<void>>> entries_;
};

// As on CUDA, each thread starts on device 0, and a device gets a context when it is first used.
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_streams[kMaxDevices] = {};
inline std::atomic<bool> has_context[kMaxDevices];

// Threads use these while the process exits, so they are never destroyed.
inline auto& queues = *new std::map<std::pair<int, int>, Queue>;
inline auto& queues_mutex = *new std::mutex;

inline Queue& queue_of(c10::Stream stream) {
  has_context[stream.device_index()] = true;
  const std::scoped_lock lock(queues_mutex);
  return queues[{stream.device_index(), stream.id()}];
}

inline c10::Stream stream_on(c10::Device device) {
  const c10::DeviceIndex index = device.has_index() ? device.index() : current_device;
  return c10::Stream(c10::Stream::UNSAFE, {kType, index}, current_streams[index]);
}

inline c10::Stream pool_stream(c10::Device device, bool high_priority) {
  static std::atomic<int> count[kMaxDevices][2];
  device = stream_on(device).device();
  const int id = 1 + (high_priority ? 32 : 0) + (count[device.index()][high_priority]++ % 32);
  return c10::Stream(c10::Stream::UNSAFE, device, id);
}

// The same memory as a CPU tensor, whether or not the streams are done with it. Like a kernel's
// pointer, it does not keep a device's memory allocated.
inline at::Tensor peek(const at::Tensor& tensor) {
  const c10::Storage kept = tensor.is_cpu() ? tensor.storage() : c10::Storage();
  return at::from_blob(
      tensor.data_ptr(), tensor.sizes(), tensor.strides(), [kept](void*) {},
      at::dtype(tensor.scalar_type()));
}

// Keeps freed memory from being reused until `stream` has done what it holds then.
void record_stream(const c10::DataPtr& memory, c10::Stream stream);

}  // namespace toy
