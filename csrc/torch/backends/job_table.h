#pragma once

#include <condition_variable>
#include <functional>
#include <list>

#include "core/runtime/communicator.h"
#include "torch/backends/job.h"
#include "torch/util/gil.h"

namespace pgsdk::backends {

// The pending jobs of one membership, and the one place where they end: with success, or all
// together with the first failure. Its lock also guards the `Workers` and the `Watchdog`.
// Thread-safe. A method that takes a `Lock` needs it to be held.
class JobTable : public std::enable_shared_from_this<JobTable> {
 public:
  // No tensor or Python object may be dropped under it.
  using Lock = std::unique_lock<std::mutex>;

  JobTable(std::shared_ptr<Communicator> communicator, std::string name)
      : communicator(std::move(communicator)),
        membership(this->communicator->membership()),
        name_(std::move(name)) {}

  Lock lock() { return Lock(mutex_); }
  // Waits until `done` says so, and answers Ctrl-C. Returns false if `limit` came first.
  bool await(Lock& lock, TimePoint limit, const std::function<bool()>& done);

  // Throws if no further job may be added.
  void check_open();
  void refuse_new_jobs(const Lock& /*lock*/) { closing_ = true; }
  // Refuses a job whose memory a pending one uses, unless both are collectives and so run in order.
  void claim_memory(Job& job);
  // Refuses memory that a pending job is yet to write.
  void check_readable(std::span<const Access> accesses);
  // If the table has stopped, it ends the job at once and returns false.
  bool add(const Lock& lock, const JobPointer& job);
  // The jobs in the order of their calls. The watchdog takes out those that are done.
  std::list<JobPointer>& jobs(const Lock& /*lock*/) { return jobs_; }
  size_t unfinished() const { return unfinished_; }

  // Says that the job's results are queued on `stream`, which is all that a wait waits for.
  void note_launch(Job& job, const std::shared_ptr<Adapter>& adapter,
                   std::optional<c10::Stream> stream);
  // Ends a launched job if its device has finished it, or its backend reports an error.
  void query_device(Job& job);
  // Waits until the job is done, and queries its device meanwhile. Returns false at `limit`.
  bool await_end(Job& job, TimePoint limit);
  // Ends a job. `finish` first waits until its tensors are no longer being copied.
  void end(const Lock& lock, Job& job, const SharedFailure& failure);
  void finish(Job& job, const SharedFailure& failure);
  // Sees to it that the job's promise is fulfilled once the job is ready.
  void watch(Job& job, const std::shared_ptr<Promise>& promise);
  // Waits for the callbacks of the jobs' futures.
  void drain_callbacks(TimePoint limit) { callbacks_.drain(limit, check_signals); }

  // These three fail the whole group.
  void fail(const Failure& failure);
  void fail_overdue(const Job& job, Duration waited);
  void blame_backend(const Job& job, const std::exception& error);
  // Ends all jobs, and tells the threads to end. With no failure, the group is closing.
  void stop(const SharedFailure& failure);
  bool stopped(const Lock& /*lock*/) const { return stopped_; }
  const SharedFailure& failure(const Lock& /*lock*/) const { return failure_; }
  SharedFailure named(Cause cause, const std::string& what) const;

  // Starts a thread, whose `woken` is notified when the table stops. The thread is detached, as a
  // backend may never return, so `body` must own all that it uses.
  void spawn(const Lock& lock, const char* name, std::condition_variable& woken,
             std::function<void()> body);
  int threads(const Lock& /*lock*/) const { return threads_; }

  const std::shared_ptr<Communicator> communicator;
  const Membership membership;
  // This is held during a submission, so that the workers' order is that of the communicator.
  std::recursive_mutex order;

 private:
  void make_ready(const Lock& lock, Job& job);
  SharedFailure failure_or_closed() const;
  void give_up_on(const std::exception& error) noexcept;

  const std::string name_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::condition_variable*> sleepers_;
  Hazards hazards_;
  std::list<JobPointer> jobs_;
  std::atomic<size_t> unfinished_ = 0;
  SharedFailure failure_;
  bool closing_ = false;
  bool stopped_ = false;
  int threads_ = 0;
  CallbackExecutor callbacks_;
};

}  // namespace pgsdk::backends
