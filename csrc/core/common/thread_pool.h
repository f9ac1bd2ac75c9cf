#pragma once

#include <atomic>
#include <thread>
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

  // Calls `task(offset, length)` on parts that cover `bytes`. The task must not throw.
  template <typename Task>
  void for_each_slice(size_t bytes, const Task& task) {
    if (helpers == 0 || bytes < kMinSharedBytes) return task(size_t{0}, bytes);
    run({bytes, &task, [](const void* erased, size_t offset, size_t length) {
           (*static_cast<const Task*>(erased))(offset, length);
         }});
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
