#include "torch/backends/job_table.h"

#include <thread>

#include "core/common/text.h"
#include "core/common/thread.h"

namespace pgsdk::backends {
namespace {

constexpr std::chrono::milliseconds kSignalInterval(50);
constexpr int kTriesToFail = 100;
// A backend may notice a peer's death a moment before the group can name that peer.
constexpr std::chrono::milliseconds kBlameDelay(100);
constexpr std::chrono::milliseconds kBlameInterval(4);
// A waiter queries the device after a share of the time that it has waited, within these bounds.
constexpr int kQueryShare = 16;
constexpr std::chrono::microseconds kShortestQueryInterval(10);
constexpr std::chrono::microseconds kLongestQueryInterval(1000);
constexpr size_t kMaxErrorBytes = 1000;

// An operation that has already ended, which lets the core's callback executor fulfill a promise.
class Completion final : public Operation {
 public:
  Completion(Membership membership, Job& job)
      : Operation(Type::kCollective, membership), description_(job.describe()) {
    attachment = std::make_unique<Fulfiller>(std::move(job.watched));
    timeout = job.timeout;
    watcher = job.watcher;
    end(job.failure);
  }

  std::string describe() const override { return description_; }
  Summary summary() const override { return {"future"}; }

 private:
  struct Fulfiller final : Attachment {
    explicit Fulfiller(std::shared_ptr<Promise> promise) : promise(std::move(promise)) {}
    void notify(const SharedFailure& failure) override { promise->fulfill(failure); }
    std::shared_ptr<Promise> promise;
  };

  std::string description_;
};

const char* why_transfers_stall(Job::Grouping grouping) {
  switch (grouping) {
    case Job::Grouping::kByPeer:
      return "On NCCL, a send or a recv holds up later ones until it is matched, and a batch does "
             "not match it. To send and receive at once, call sendrecv, or batch_isend_irecv on "
             "both ranks.";
    case Job::Grouping::kBatch:
      return "On NCCL, a batch is matched only by batches. If it is the group's first call on the "
             "device, it needs every rank.";
    default:
      return "On this backend, a send ends only once it is received.";
  }
}

}  // namespace

bool JobTable::await(Lock& lock, TimePoint limit, const std::function<bool()>& done) {
  while (!changed_.wait_until(lock, std::min(limit, Clock::now() + kSignalInterval), done)) {
    if (Clock::now() >= limit) return false;
    lock.unlock();
    check_signals();
    lock.lock();
  }
  return true;
}

SharedFailure JobTable::named(Cause cause, const std::string& what) const {
  return std::make_shared<const Failure>(cause, "group \"" + name_ + "\": " + what);
}

SharedFailure JobTable::failure_or_closed() const {
  return failure_ ? failure_ : named(Cause::kClosed, "it has been closed.");
}

void JobTable::check_open() {
  const Lock held(mutex_);
  if (closing_) throw closed_group(name_);
  if (failure_) throw Failure(*failure_);
  if (unfinished_ >= kMaxPendingOperations) refuse_more_operations();
}

void JobTable::claim_memory(Job& job) {
  Accesses accesses;
  if (!job.device.is_meta()) job.operation->list_accesses(accesses);
  const Lock held(mutex_);
  for (const auto& use : hazards_.conflicts(accesses, job.is_transfer())) {
    refuse("a tensor shares memory with " + use->operation().describe() +
           ", which is still pending on the backend \"" + job.backend +
           "\". Wait for that first, or pass another tensor.");
  }
  job.use = hazards_.add(*job.operation, !job.is_transfer(), accesses);
}

void JobTable::check_readable(std::span<const Access> accesses) {
  const Lock held(mutex_);
  for (const auto& use : hazards_.conflicts(accesses, true)) refuse_unwritten(use->operation());
}

bool JobTable::add(const Lock& lock, const JobPointer& job) {
  ++unfinished_;
  stopped_ ? end(lock, *job, failure_or_closed()) : jobs_.push_back(job);
  return !stopped_;
}

void JobTable::finish(Job& job, const SharedFailure& failure) {
  const std::scoped_lock untouched(job.touching);
  end(lock(), job, failure);
}

void JobTable::end(const Lock& lock, Job& job, const SharedFailure& failure) {
  if (job.done) return;
  job.unpin();
  job.failure = failure;
  job.done = true;
  --unfinished_;
  make_ready(lock, job);
}

void JobTable::make_ready(const Lock& /*lock*/, Job& job) {
  changed_.notify_all();
  // From here on it is the device's streams that keep order, as in torch.
  job.use.reset();
  job.unpin();
  if (job.ready.exchange(true) || !job.watched) return;
  std::shared_ptr<Operation> completion = std::make_shared<Completion>(membership, job);
  if (!callbacks_.post(completion)) throw std::bad_alloc();
}

void JobTable::note_launch(Job& job, const std::shared_ptr<Adapter>& adapter,
                           std::optional<c10::Stream> stream) {
  if (const std::shared_ptr<Promise> promise = job.promise.lock()) {
    const Lock held(mutex_);
    if (job.done) return;
    promise->stream = stream;
    // Later, the future's event would follow the next jobs too. It has no callbacks yet.
    if (!promise->watched) promise->fulfill(nullptr);
  }
  const Lock held(mutex_);
  if (job.done) return;
  job.adapter = adapter;
  make_ready(held, job);
}

void JobTable::query_device(Job& job) {
  if (!job.ready || job.done || !job.adapter) return;
  try {
    const bool finished = job.device_has_finished();
    job.adapter->check();
    if (!finished) return;
  } catch (const std::exception& error) {
    return blame_backend(job, error);
  }
  job.release();
  // An aborted kernel finishes too, but by then the table has its failure.
  const Lock held(mutex_);
  end(held, job, failure_);
}

bool JobTable::await_end(Job& job, TimePoint limit) {
  Lock held(mutex_);
  if (!await(held, limit, [&] { return job.ready.load(); })) return false;
  const TimePoint start = Clock::now();
  for (TimePoint now = start; !job.done; now = Clock::now()) {
    held.unlock();
    query_device(job);
    if (now - start >= kSignalInterval) check_signals();
    held.lock();
    if (now >= limit) break;
    const Duration interval = std::clamp<Duration>((now - start) / kQueryShare,
                                                   kShortestQueryInterval, kLongestQueryInterval);
    changed_.wait_for(held, interval, [&] { return job.done.load(); });
  }
  return job.done;
}

void JobTable::watch(Job& job, const std::shared_ptr<Promise>& promise) {
  Lock held(mutex_);
  if (promise->watched) return;
  if (!job.ready) {
    job.watcher = callbacks_.next_watcher();
    job.watched = promise;
    promise->watched = true;
    return;
  }
  const SharedFailure failure = job.failure;
  held.unlock();
  promise->fulfill(failure);
}

void JobTable::fail(const Failure& failure) {
  communicator->fail(failure, membership.epoch);
  const SharedFailure first = communicator->failure();
  stop(first ? first : named(failure.cause(), failure.what()));
}

void JobTable::fail_overdue(const Job& job, Duration waited) {
  if (job.done) return;
  std::vector<int> ranks;
  std::string why = "Every rank had called it, so one is stuck or slow in the backend.";
  if (job.is_transfer()) {
    const Lock held(mutex_);
    if (job.peer >= 0) ranks = {job.peer};
    why = why_transfers_stall(job.grouping);
  } else if (!job.check) {
    why = "With options={\"check\": True}, this error would name the ranks that are missing.";
  }
  fail({Cause::kDeadline,
        job.describe() + " did not finish " + within_timeout(waited) + " on the backend \"" +
            job.backend + "\". " + why,
        ranks});
}

void JobTable::blame_backend(const Job& job, const std::exception& error) {
  const TimePoint limit = Clock::now() + kBlameDelay;
  while (!job.done && !communicator->failure() && Clock::now() < limit) {
    std::this_thread::sleep_for(kBlameInterval);
  }
  const auto* of_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string why =
      of_torch != nullptr ? of_torch->what_without_backtrace() : describe_exception(error);
  fail({Cause::kPeer,
        job.describe() + " failed in the backend \"" + job.backend + "\" on " +
            name_rank(membership.rank) + ": " + printable(why.substr(0, kMaxErrorBytes)),
        {membership.rank}});
}

void JobTable::stop(const SharedFailure& failure) {
  Lock held(mutex_);
  if (!std::exchange(stopped_, true)) failure_ = failure;
  for (std::condition_variable* woken : std::exchange(sleepers_, {})) woken->notify_one();
  const SharedFailure cause = failure_or_closed();
  const std::vector<JobPointer> jobs(jobs_.begin(), jobs_.end());
  held.unlock();
  for (const JobPointer& job : jobs) finish(*job, cause);
}

void JobTable::spawn(const Lock& /*lock*/, const char* name, std::condition_variable& woken,
                     std::function<void()> body) {
  sleepers_.reserve(sleepers_.size() + 1);
  start_thread(name, [self = shared_from_this(), body = std::move(body)] {
    try {
      body();
    } catch (const std::exception& error) {
      self->give_up_on(error);
    }
    const Lock held(self->mutex_);
    --self->threads_;
    self->changed_.notify_all();
  }).detach();
  sleepers_.push_back(&woken);
  ++threads_;
}

// A thread cannot go on, and others would wait for it in vain.
void JobTable::give_up_on(const std::exception& error) noexcept {
  for (int tries = 0; tries < kTriesToFail; ++tries) {
    try {
      return fail(own_fault(membership.rank, error));
    } catch (const std::exception&) {
      std::this_thread::sleep_for(kSignalInterval);  // Memory may come free.
    }
  }
}

}  // namespace pgsdk::backends
