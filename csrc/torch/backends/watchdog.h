#pragma once

#include "torch/backends/workers.h"

namespace pgsdk::backends {

// The thread that ends jobs whether or not their backend ever returns: when a device has finished
// one, when one is overdue, and when the group has failed. Thread-safe.
class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  Watchdog(std::shared_ptr<JobTable> table, std::shared_ptr<Workers> workers)
      : table_(std::move(table)), workers_(std::move(workers)) {}

  // Says that a job was added. The first call starts the thread.
  void wake(const JobTable::Lock& lock);
  bool started(const JobTable::Lock& /*lock*/) const { return started_; }
  // Does for one job, on the calling thread, what the watchdog does for all.
  void check(const JobPointer& job, TimePoint now);

 private:
  void run();
  void check_leaving_peers(const Job& job, const LeavingPeers& peers);

  const std::shared_ptr<JobTable> table_;
  const std::shared_ptr<Workers> workers_;
  std::condition_variable woken_;
  bool started_ = false;
  bool idle_ = false;
};

}  // namespace pgsdk::backends
