#pragma once

#include <map>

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
  };
  using Routes = std::map<c10::DeviceType, Route>;

  // `factory` is the Python object that makes backends. This constructor needs the GIL.
  Dispatcher(std::shared_ptr<Communicator> communicator, std::string name, Routes routes,
             pybind11::object factory);

  JobTable& table() const { return *table_; }
  bool native_on_cpu() const;

  JobPointer submit(const Call& call, Duration timeout);
  // Returns once the job is ready, or with a timeout once it is done.
  void wait(const JobPointer& job, std::optional<Duration> timeout);
  bool poll(const JobPointer& job);

  // Ends all jobs, as the group has another membership now.
  void retire() { table_->stop(table_->named(Cause::kAborted, "its membership has changed.")); }
  // Lets pending jobs end, aborts the group if that takes over `patience`, and closes the backends.
  void close(std::optional<Duration> patience);

 private:
  Route& route_for(const Job& job);
  void announce_collective(Job& job, Route& route);
  void announce_transfer(Job& job, const Route& route);
  void submit_to_core(const std::shared_ptr<Operation>& operation, Duration timeout);

  const std::shared_ptr<JobTable> table_;
  const std::shared_ptr<Workers> workers_;
  const std::shared_ptr<Watchdog> watchdog_;
  // The table's `order` guards these two.
  Routes routes_;
  uint64_t next_send_id_ = 0;
};

}  // namespace pgsdk::backends
