// torch's coalescing. One Work stands for all operations. They start as they are called, except for
// NCCL's sends and recvs, which start together at the end.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "torch/work/work.h"

namespace pgsdk {

// The batch that each thread has open. Thread-safe.
class Batches {
 public:
  void open();
  c10::intrusive_ptr<c10d::Work> close();
  bool is_open();

  WorkPointer note(WorkPointer work) {
    // Relaxed: a thread needs to see only its own batch.
    if (any_open_.load(std::memory_order_relaxed)) add(work);
    return work;
  }

 private:
  void add(const WorkPointer& work);

  std::mutex mutex_;
  std::map<std::thread::id, std::vector<WorkPointer>> open_;
  std::atomic<bool> any_open_ = false;
};

}  // namespace pgsdk
