#include "torch/backends/watchdog.h"

#include "core/common/text.h"

namespace pgsdk::backends {
namespace {

constexpr std::chrono::milliseconds kBusyInterval(4);
constexpr std::chrono::milliseconds kIdleInterval(200);

}  // namespace

void Watchdog::wake(const JobTable::Lock& lock) {
  if (!std::exchange(started_, true)) {
    table_->spawn(lock, "pgsdk-watchdog", woken_, [self = shared_from_this()] { self->run(); });
  }
  if (std::exchange(idle_, false)) woken_.notify_one();
}

void Watchdog::run() {
  std::vector<JobPointer> jobs;
  JobTable::Lock lock = table_->lock();
  std::list<JobPointer>& pending = table_->jobs(lock);
  while (!table_->stopped(lock)) {
    jobs.assign(pending.begin(), pending.end());
    pending.remove_if([](const JobPointer& job) { return job->done.load(); });
    lock.unlock();
    if (const SharedFailure failure = table_->communicator->failure()) {
      table_->stop(failure);
      lock.lock();
      break;
    }
    const TimePoint now = Clock::now();
    const LeavingPeers leaving = table_->communicator->leaving_peers();
    for (const JobPointer& job : jobs) {
      check(job, now);
      check_leaving_peers(*job, leaving);
    }
    const bool quiet = jobs.empty();
    jobs.clear();
    lock.lock();
    idle_ = quiet && pending.empty();
    if (!table_->stopped(lock)) woken_.wait_for(lock, idle_ ? kIdleInterval : kBusyInterval);
  }
  // A device may use the jobs' tensors until its backend has been aborted.
  const std::list<JobPointer> ended = std::exchange(pending, {});
  const bool failed = table_->failure(lock) != nullptr;
  lock.unlock();
  if (failed) workers_->abort_backends();
}

void Watchdog::check(const JobPointer& job, TimePoint now) {
  if (job->done) return;
  try {
    workers_->enqueue_if_matched(job);
  } catch (const std::exception& error) {
    return table_->blame_backend(*job, error);
  }
  table_->query_device(*job);
  // An overdue check is left to the communicator, which can name the missing ranks.
  const bool checked = !job->check || (job->check->done() && !job->check->failure());
  if (checked && now >= job->deadline) table_->fail_overdue(*job, job->timeout);
}

// A rank leaves only once its own jobs are done, so one that has not done its part never will.
void Watchdog::check_leaving_peers(const Job& job, const LeavingPeers& peers) {
  for (const auto& [peer, issued] : peers) {
    if (job.done) return;
    const bool unreceived = job.kind() == CallKind::kSend && job.check && job.peer == peer &&
                            !job.asked_for && job.operation->summary().bytes > 0;
    const bool uncalled =
        !job.is_transfer() && static_cast<const Collective&>(*job.operation).sequence >= issued;
    if (!unreceived && !uncalled) continue;
    table_->fail(
        {Cause::kPeer,
         job.describe() + " cannot finish, as " + name_rank(peer) + " has closed the group.",
         {peer}});
  }
}

}  // namespace pgsdk::backends
