#pragma once

#include <atomic>
#include <thread>
#include <utility>
#include <vector>

#include "core/common/limits.h"

namespace pgsdk {

// Threads that take a share of one caller's large copies and sums. They start on first use, and the
// caller never waits for one to wake up. Not thread-safe.
class ThreadPool {
 public:
  // Each element is worked out alone, so it gets the same bits whichever thread takes its slice.
  static constexpr size_t kSlice = 16 * kKiB;
  static constexpr size_t kMinSharedBytes = 4 * kSlice;

  ThreadPool() = default;
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // Calls `task(offset, length)` on parts that cover `bytes`. The task must not throw. It reads
  // `weight` bytes for each of those.
  template <typename Task>
  void for_each_slice(size_t bytes, const Task& task, size_t weight = 1) {
    if (helpers == 0 || bytes <= kSlice || bytes * weight < kMinSharedBytes) {
      return task(size_t{0}, bytes);
    }
    run({bytes, &task, [](const void* erased, size_t offset, size_t length) {
           (*static_cast<const Task*>(erased))(offset, length);
         }});
  }
  // The same for `count` rows of `width` bytes. It calls `task(row, offset, length)`.
  template <typename Task>
  void for_each_row(size_t count, size_t width, const Task& task) {
    if (width == 0) return;
    for_each_slice(count * width, [&](size_t first, size_t bytes) {
      size_t offset = first % width;
      for (size_t row = first / width; bytes > 0; ++row) {
        const size_t length = std::min(bytes, width - offset);
        task(row, std::exchange(offset, 0), length);
        bytes -= length;
      }
    });
  }

  // How many bytes the pool's own threads have worked on.
  size_t bytes_helped() const { return bytes_helped_; }

  size_t helpers = 0;  // How many threads it may have. With none, the caller does all the work.

 private:
  struct Job {
    size_t bytes = 0;
    const void* task = nullptr;
    void (*call)(const void* task, size_t offset, size_t length) = nullptr;
  };
  static constexpr int kStop = -1;

  void run(const Job& job);
  bool take_slice(bool helping);
  void help();

  Job job_;  // A thread may read it only while it has a slice.
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::atomic<size_t> bytes_helped_ = 0;
  std::vector<std::thread> threads_;
  bool out_of_threads_ = false;
};

}  // namespace pgsdk
