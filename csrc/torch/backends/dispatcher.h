#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <map>

#include "core/engine/communicator.h"
#include "torch/backends/job.h"
#include "torch/util/tensors.h"

namespace pgsdk::backends {

// Runs one membership's operations on its backends, other than the native one for the CPU.
// Thread-safe, and never to be called with the GIL.
//
// The communicator stays in charge. Each collective first passes through it with no data, which
// gives it its sequence number and compares it between ranks. One worker thread then runs the
// collectives in that order, and a monitor ends them all once the group fails or one is overdue,
// whether or not the backend ever returns. Transfers have a worker and a backend of two ranks for
// each peer and direction, so that they wait neither for other ranks nor for each other.
class Dispatcher : public std::enable_shared_from_this<Dispatcher> {
 public:
  struct Route {
    std::string backend;
    bool checked = true;
    bool used = false;
  };
  using Routes = std::map<c10::DeviceType, Route>;
  using Make = std::function<std::shared_ptr<Operation>(Place, Tensors&)>;
  // Gives the communicator what `Make` makes.
  using Submit = std::function<void(const Make&)>;

  // `maker` is a `Maker` of the Python package. This one needs the GIL.
  Dispatcher(std::shared_ptr<Communicator> communicator, std::string name, Routes routes,
             pybind11::object maker);

  const std::shared_ptr<Communicator>& communicator() const { return communicator_; }
  bool native_on_cpu() const;
  bool has_pending() const { return unfinished_ > 0; }
  bool has_threads();

  std::shared_ptr<Job> submit(Call call, Duration timeout, const Submit& submit);
  // Returns once the job is ready, or with a timeout once it is done.
  void wait(const std::shared_ptr<Job>& job, std::optional<Duration> timeout);
  bool poll(const std::shared_ptr<Job>& job);
  std::shared_ptr<Promise> promise(Job& job);
  // Refuses memory that a pending job is yet to write. It may be called with the GIL.
  void check_readable(std::span<const Access> accesses);

  // The group has another membership now.
  void retire();
  // Lets pending jobs end, aborting the group after `patience`, and closes the backends.
  void close(std::optional<Duration> patience);

 private:
  struct Channel {
    c10::DeviceType device = c10::DeviceType::CPU;
    int from = -1;  // the collectives of all devices share the one that has no ranks
    int to = -1;
    auto operator<=>(const Channel&) const = default;
  };
  struct Worker {
    Channel channel;
    std::condition_variable woken;
    std::deque<std::shared_ptr<Job>> queue;
    bool busy = false;
    std::map<c10::DeviceType, std::shared_ptr<Carrier>> carriers;
    std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, c10::Stream> streams;
  };
  using Jobs = std::vector<std::shared_ptr<Job>>;

  Route& route_for(const Job& job);
  void submit_collective(Job& job, const Submit& submit);
  void submit_transfer(Job& job, const Submit& submit);
  void claim_memory(Job& job);
  void admit(const std::shared_ptr<Job>& job);
  Worker& worker_for(const Job& job);
  void spawn(const char* name, std::function<void()> body);
  void give_up_on(const std::exception& error) noexcept;
  void take_header(const std::shared_ptr<Job>& job);
  void finish(Job& job, const SharedFailure& failure);
  void end(Job& job, const SharedFailure& failure);
  void make_ready(Job& job);

  void serve(Worker& worker);
  void attempt(Worker& worker, std::shared_ptr<Job> job);
  std::shared_ptr<Carrier> carrier_for(Worker& worker, const Job& job);
  std::shared_ptr<Job> exchange_ticket(Worker& worker, Carrier& carrier, std::shared_ptr<Job> job);
  std::optional<c10::Stream> stream_for(Worker& worker, const Job& job);
  void await_earlier(const Job& barrier);
  void blame_backend(const Job& job, const std::exception& error);

  void monitor();
  void look_after(const std::shared_ptr<Job>& job, TimePoint now);
  void check_leavers(const Job& job, const Leavers& leavers);
  void fail_overdue(const Job& job, Duration waited);
  void fail(const Failure& failure);
  void stop(const SharedFailure& failure);
  SharedFailure named(Cause cause, const std::string& what) const;

  const std::shared_ptr<Communicator> communicator_;
  const Place place_;
  const std::string name_;
  const Held maker_;

  std::recursive_mutex order_;  // keeps the workers' order that of the communicator
  Routes routes_;
  uint64_t tickets_ = 0;

  std::mutex mutex_;  // no tensor or Python object is ever dropped under it
  std::condition_variable changed_;
  std::condition_variable monitor_woken_;
  Hazards hazards_;
  std::list<std::shared_ptr<Job>> pending_;  // the monitor takes out those that are done
  std::atomic<size_t> unfinished_ = 0;
  std::map<Channel, Worker> workers_;
  SharedFailure failure_;
  bool closing_ = false;
  bool stopping_ = false;
  bool monitored_ = false;
  bool monitor_dozes_ = false;
  int threads_ = 0;
  CallbackExecutor callbacks_;
};

}  // namespace pgsdk::backends
