#pragma once

#include <deque>
#include <map>

#include "torch/backends/job_table.h"

namespace pgsdk::backends {

// The threads that run jobs on their backends, and make those backends on first use. Thread-safe.
//
// One worker runs all collectives, in order. Transfers have a worker and a backend of two ranks for
// each peer and direction, so that they wait neither for other ranks nor for each other.
//
// A group of NCCL's must be on one communicator. So there, as in torch, both directions share a
// backend, and batches go to that of the collectives.
class Workers : public std::enable_shared_from_this<Workers> {
 public:
  // `factory` is the Python object that makes backends. This constructor needs the GIL.
  Workers(std::shared_ptr<JobTable> table, pybind11::object factory)
      : table_(std::move(table)), factory_(std::move(factory)) {}

  // Hands a job to its worker. It may release the lock for a while.
  void enqueue(JobTable::Lock& lock, const JobPointer& job);
  // Does so for a checked recv if its header has come, and does nothing for other jobs.
  void enqueue_if_matched(const JobPointer& job);
  // Removes the transfers that go to the first of their workers, and gives the job that leads them.
  // All ranks take workers in one order, so that a ring cannot wait for itself.
  JobPointer take_group(std::vector<JobPointer>& transfers) const;
  // Interrupts all backends, after a failure.
  void abort_backends();
  // Ends the backends' blocked calls to their stores.
  void close_stores() { factory_.call("abort"); }

 private:
  // The worker of the collectives, on all devices, has the default key.
  struct Key {
    c10::DeviceType device = c10::DeviceType::CPU;
    int from = -1;
    int to = -1;
    auto operator<=>(const Key&) const = default;
  };
  struct Worker {
    Key key;
    std::condition_variable woken;
    std::deque<JobPointer> queue;
    bool busy = false;
    std::map<c10::DeviceType, std::shared_ptr<Adapter>> adapters;
    std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, c10::Stream> streams;
  };

  Key key_of(const Job& job) const;
  Worker& worker_for(const JobTable::Lock& lock, const Job& job);
  void serve(Worker& worker);
  void run(Worker& worker, JobPointer job);
  std::shared_ptr<Adapter> adapter_for(Worker& worker, const Job& job);
  JobPointer exchange_id(Worker& worker, Adapter& adapter, JobPointer job);
  static std::optional<c10::Stream> stream_for(Worker& worker, const Job& job);
  void await_earlier(const Job& barrier);

  const std::shared_ptr<JobTable> table_;
  const PyHandle factory_;
  std::map<Key, Worker> workers_;
};

}  // namespace pgsdk::backends
