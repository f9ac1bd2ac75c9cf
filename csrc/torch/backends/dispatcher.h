#pragma once

#include <map>
#include <thread>

#include "torch/backends/watchdog.h"
#include "torch/tensors/tensors.h"

namespace pgsdk::backends {

// Runs one membership's calls on its backends, other than the native one for the CPU. Thread-safe,
// and not to be called with the GIL unless a method says so.
//
// The communicator stays in charge. Each collective first passes through it with no data, which
// numbers it and compares it between ranks. It then becomes a job in the `JobTable`, which the
// `Workers` run and the `Watchdog` watches.
class Dispatcher {
 public:
  // The backend of one device type.
  struct Route {
    std::string backend;
    bool checked = true;  // Whether each call is compared between the ranks.
    bool used = false;
    std::optional<at::Device> device = std::nullopt;  // The one that NCCL is bound to.

    bool is_nccl() const { return backend == "nccl"; }
  };
  using Routes = std::map<c10::DeviceType, Route>;

  // `factory` is the Python object that makes backends. This constructor needs the GIL.
  Dispatcher(std::shared_ptr<Communicator> communicator, std::string name, Routes routes,
             pybind11::object factory);

  JobTable& table() const { return *table_; }
  bool native_on_cpu() const;

  struct Submitted {
    JobPointer job;
    std::shared_ptr<Promise> promise;
  };
  // On NCCL it returns once the call is launched, as torch does, because all of a device's
  // communicators must launch in the program's order. Only a transfer that is `in_batch`, or that
  // awaits its recv, is held back.
  Submitted submit(const Call& call, Duration timeout, bool in_batch);
  // Launches the transfers that were held back for this thread.
  void launch_held();
  // Waits until the job is ready, or with a timeout until it is done. The current stream then
  // follows it.
  void wait(const JobPointer& job, std::optional<Duration> timeout);
  bool poll(const JobPointer& job);

  // Ends all jobs, as the group has another membership now.
  void retire() { table_->stop(table_->named(Cause::kAborted, "its membership has changed.")); }
  // Lets pending jobs end, aborts the group if that takes over `patience`, and closes the backends.
  void close(std::optional<Duration> patience);

 private:
  Submitted add_job(const Call& call, Duration timeout, bool in_batch);
  void enqueue(const JobPointer& job);
  void await_launch(const Job& job);
  Route& route_for(const Job& job);
  void announce_collective(Job& job, Route& route);
  void announce_transfer(Job& job, const Route& route);
  void submit_to_core(const std::shared_ptr<Operation>& operation, Duration timeout);

  const std::shared_ptr<JobTable> table_;
  const std::shared_ptr<Workers> workers_;
  const std::shared_ptr<Watchdog> watchdog_;
  // The table's `order` guards these.
  Routes routes_;
  uint64_t next_send_id_ = 0;
  std::map<std::thread::id, std::vector<JobPointer>> held_;
};

}  // namespace pgsdk::backends
