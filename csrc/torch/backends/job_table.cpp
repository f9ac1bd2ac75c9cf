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
constexpr size_t kMaxErrorBytes = 1000;

// An operation that has already ended, which lets the core's callback executor fulfill a promise.
class Completion final : public Operation {
 public:
  Completion(Membership membership, const Job& job)
      : Operation(Type::kCollective, membership), description_(job.describe()) {
    attachment = std::make_unique<Fulfiller>(job.promise);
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
  if (job.ready.exchange(true) || !job.promise) return;
  job.promise->stream = job.stream;
  std::shared_ptr<Operation> completion = std::make_shared<Completion>(membership, job);
  if (!callbacks_.post(completion)) throw std::bad_alloc();
}

std::shared_ptr<Promise> JobTable::promise(Job& job) {
  std::vector<c10::Device> devices;
  if (has_streams(job.device)) devices.push_back(job.device);
  auto made = std::make_shared<Promise>();
  made->future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  made->results = job.results;
  Lock held(mutex_);
  if (job.promise) return job.promise;
  if (!job.ready) job.watcher = callbacks_.next_watcher();
  job.promise = made;
  if (!job.ready) return made;
  made->stream = job.stream;
  const SharedFailure failure = job.failure;
  held.unlock();
  made->fulfill(failure);
  return made;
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
    why = "On this backend, a send ends only once it is received.";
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
