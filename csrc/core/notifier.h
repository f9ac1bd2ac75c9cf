#pragma once

#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/operation.h"

namespace pgsdk {

// Threads that tell attachments of their operations' ends, in order, and let go of them. Both may
// need the GIL or run users' callbacks, which must never hold up progress. Thread-safe.
//
// A callback may wait for an operation that it issues. So whatever is watched from one of these
// threads is reported by the next one, or by a spare if that one is in a callback too.
class Notifier {
 public:
  Notifier();
  Notifier(const Notifier&) = delete;
  Notifier& operator=(const Notifier&) = delete;
  ~Notifier();

  // The thread that should report an operation that the calling thread watches.
  int next_watcher();
  void post(std::shared_ptr<Operation> operation);
  // Waits until all that was posted is done with, and ends the threads.
  void drain();

 private:
  static constexpr int kThreads = 4;
  struct Queue;

  static void serve(const std::shared_ptr<Queue>& queue, int index);
  static void guard(const std::shared_ptr<Queue>& queue);
  std::vector<std::thread> stop();

  std::mutex mutex_;
  std::vector<std::shared_ptr<Queue>> queues_;
  std::vector<std::thread> threads_;  // started on first use
};

}  // namespace pgsdk
