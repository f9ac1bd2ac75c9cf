#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "core/protocol/operation.h"

namespace pgsdk {

// Threads that complete the futures of operations, in order, and then release their tensors. Both
// may need the GIL or run users' callbacks, which must never hold up progress. Thread-safe.
//
// A callback may wait for an operation that it issues. So an operation that is watched from one of
// these threads is reported by the next thread, or by a spare one if that is in a callback too.
class CallbackExecutor {
 public:
  CallbackExecutor();
  CallbackExecutor(const CallbackExecutor&) = delete;
  CallbackExecutor& operator=(const CallbackExecutor&) = delete;
  ~CallbackExecutor();

  // The thread that should report an operation that the calling thread watches. It is started now,
  // so that a failure to start it can be thrown to the caller.
  int next_watcher();
  // Takes the operation over. Returns false if threads or memory have run out.
  bool post(std::shared_ptr<Operation>& operation) noexcept;
  // Waits until all that was posted is done with, and ends the threads. A callback that outlasts
  // `limit`, or its operation's timeout, is left to go on. `interrupt` may throw to end the wait.
  void drain(TimePoint limit, const std::function<void()>& interrupt);

 private:
  static constexpr int kThreads = 4;
  class Queue;
  using Queues = std::vector<std::shared_ptr<Queue>>;

  Queue& queue_at(int index);
  Queues stop();

  std::mutex mutex_;
  Queues queues_;  // Made on first use.
};

}  // namespace pgsdk
