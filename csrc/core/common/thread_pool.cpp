#include "core/common/thread_pool.h"

#include "core/common/clock.h"
#include "core/common/thread.h"

namespace pgsdk {
namespace {

// A large operation is a stream of jobs, and a thread that slept between them would miss most.
constexpr Duration kHelperSpinTime = std::chrono::microseconds(100);

}  // namespace

ThreadPool::~ThreadPool() {
  unclaimed_ = kStop;
  unclaimed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::run(const Job& job) {
  try {
    threads_.reserve(helpers);
    while (threads_.size() < helpers && !out_of_threads_) {
      threads_.push_back(start_thread("pgsdk-helper", [this] { help(); }));
    }
  } catch (const std::exception&) {
    out_of_threads_ = true;  // The work gets done without them.
  }
  job_ = job;
  const auto slices = static_cast<int>(round_up(job.bytes, kSlice) / kSlice);
  unfinished_ = slices;
  unclaimed_ = slices;
  unclaimed_.notify_all();
  while (take_slice(false)) {
  }
  while (unfinished_ > 0) std::this_thread::yield();
}

bool ThreadPool::take_slice(bool helping) {
  int left = unclaimed_;
  while (left > 0 && !unclaimed_.compare_exchange_weak(left, left - 1)) {
  }
  if (left <= 0) return false;
  const size_t offset = round_up(job_.bytes, kSlice) - (left * kSlice);
  const size_t length = std::min(kSlice, job_.bytes - offset);
  job_.call(job_.task, offset, length);
  if (helping) bytes_helped_ += length;
  --unfinished_;
  return true;
}

void ThreadPool::help() {
  for (TimePoint busy = Clock::now(); unclaimed_ != kStop;) {
    if (take_slice(true)) {
      busy = Clock::now();
    } else if (Clock::now() - busy < kHelperSpinTime) {
      std::this_thread::yield();
    } else {
      unclaimed_.wait(0);
      busy = Clock::now();
    }
  }
}

}  // namespace pgsdk
