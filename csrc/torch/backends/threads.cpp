// The dispatcher's own threads: the workers and the monitor.
#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <thread>

#include "core/common/text.h"
#include "torch/backends/compose.h"
#include "torch/backends/dispatcher.h"

namespace pgsdk::backends {
namespace {

constexpr std::chrono::milliseconds kMonitorInterval(4);
constexpr std::chrono::milliseconds kDozingInterval(200);
// A backend may trip over a peer's death a moment before the group can name it.
constexpr std::chrono::milliseconds kBlameDelay(100);
constexpr size_t kMostErrorBytes = 1000;

uint64_t ticket_of(const Job& job) {
  return static_cast<const Header*>(job.header.const_data_ptr())->ticket;
}

}  // namespace

void Dispatcher::serve(Worker& worker) {
  std::unique_lock lock(mutex_);
  while (true) {
    worker.woken.wait(lock, [&] { return !worker.busy && (stopping_ || !worker.queue.empty()); });
    if (worker.queue.empty()) break;
    std::shared_ptr<Job> job = std::move(worker.queue.front());
    worker.queue.pop_front();
    worker.busy = true;
    lock.unlock();
    attempt(worker, std::move(job));
    lock.lock();
    worker.busy = false;
  }
  const auto carriers = std::exchange(worker.carriers, {});
  const bool failed = failure_ != nullptr;
  lock.unlock();
  for (const auto& [device, carrier] : carriers) {
    if (failed) carrier->abort();
    carrier->close();
  }
}

void Dispatcher::attempt(Worker& worker, std::shared_ptr<Job> job) {
  if (job->done) return;
  try {
    if (job->check && !job->call.is_transfer()) {
      communicator_->wait(*job->check, std::nullopt, nullptr);
      if (job->check->failure()) return stop(job->check->failure());
    }
    if (job->call.kind == Kind::kBarrier) {
      await_earlier(*job);
      return finish(*job, nullptr);
    }
    const std::shared_ptr<Carrier> carrier = carrier_for(worker, *job);
    if (job->done) return;
    if (job->call.is_transfer()) {
      if (job->check) job = exchange_ticket(worker, *carrier, job);
      job->asked_for = true;
      job->call.peer = 1 - carrier->place.rank;
    }
    const std::optional<c10::Stream> stream = stream_for(worker, *job);
    if (!carrier->on_device) {
      return job->run_on_host(*carrier, stream, [&] {
        const std::scoped_lock lock(mutex_);
        end(*job, nullptr);
      });
    }
    job->launch(*carrier, stream);
    const std::scoped_lock lock(mutex_);
    job->carrier = carrier;
    job->stream = stream;
    make_ready(*job);
  } catch (const Lacking&) {
    const char* instead = job->call.is_transfer() ? "" : " for these arguments, nor send and recv";
    finish(*job, named(Cause::kUsage, "the backend \"" + job->backend + "\" has no " +
                                          method_of(job->call.kind) + instead +
                                          ", so it cannot run " + job->outline->describe() + "."));
  } catch (const std::exception& error) {
    blame_backend(*job, error);
  }
}

std::shared_ptr<Carrier> Dispatcher::carrier_for(Worker& worker, const Job& job) {
  const c10::DeviceType device = job.device.type();
  {
    const std::scoped_lock lock(mutex_);
    const auto known = worker.carriers.find(device);
    if (known != worker.carriers.end()) return known->second;
  }
  std::vector<int> pair;
  if (worker.channel.from >= 0) pair = {worker.channel.from, worker.channel.to};
  const c10::OptionalStreamGuard guard(stream_for(worker, job));  // sets the current device too
  const double seconds = std::chrono::duration<double>(job.timeout).count();
  std::shared_ptr<Carrier> carrier = maker_.call("make", Carrier::of, job.device, pair, seconds);
  const std::scoped_lock lock(mutex_);
  return worker.carriers[device] = carrier;
}

// Recvs may be matched out of the order of the sends, so the receiver says which one it wants.
std::shared_ptr<Job> Dispatcher::exchange_ticket(Worker& worker, Carrier& carrier,
                                                 std::shared_ptr<Job> job) {
  const c10::OptionalStreamGuard guard(stream_for(worker, *job));
  const at::Tensor ticket = at::full({1}, static_cast<int64_t>(ticket_of(*job)), at::kLong)
                                .to(carrier.on_device ? job->device : at::Device(at::kCPU));
  const bool asking = job->call.kind == Kind::kRecv;
  Step step{asking ? Kind::kSend : Kind::kRecv,
            {},
            {},
            ReduceOp::kSum,
            1 - carrier.place.rank,
            job->deadline};
  (asking ? step.input : step.output).whole = ticket;
  perform(carrier, step);
  if (asking) return job;
  const auto wanted = static_cast<uint64_t>(ticket.cpu().item<int64_t>());
  if (wanted == ticket_of(*job)) return job;
  // Its header may have gone out just before it is queued.
  const std::scoped_lock in_order(order_);
  const std::scoped_lock lock(mutex_);
  const auto found =
      std::ranges::find(worker.queue, wanted, [](auto& each) { return ticket_of(*each); });
  if (found == worker.queue.end())
    throw std::runtime_error("it delivered bytes that were not sent.");
  std::shared_ptr<Job> next = std::move(*found);
  worker.queue.erase(found);
  worker.queue.push_front(std::move(job));
  return next;
}

std::optional<c10::Stream> Dispatcher::stream_for(Worker& worker, const Job& job) {
  if (!has_streams(job.device)) return std::nullopt;
  const std::pair key(job.device.type(), job.device.index());
  if (!worker.streams.contains(key)) {
    // The pool of high priority, which the program's and NCCL's own streams seldom come from.
    const c10::impl::VirtualGuardImpl device(job.device.type());
    worker.streams.emplace(key, device.getStreamFromGlobalPool(job.device, true));
  }
  return worker.streams.at(key);
}

void Dispatcher::await_earlier(const Job& barrier) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    const auto first = std::ranges::find_if(
        pending_, [](const auto& job) { return !job->done && !job->call.is_transfer(); });
    return barrier.done || (first != pending_.end() && first->get() == &barrier);
  });
}

void Dispatcher::blame_backend(const Job& job, const std::exception& error) {
  const TimePoint limit = Clock::now() + kBlameDelay;
  while (!job.done && !communicator_->failure() && Clock::now() < limit) {
    std::this_thread::sleep_for(kMonitorInterval);
  }
  const auto* of_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string why =
      of_torch != nullptr ? of_torch->what_without_backtrace() : describe_exception(error);
  fail({Cause::kPeer,
        job.describe() + " failed in the backend \"" + job.backend + "\" on " +
            name_rank(place_.rank) + ": " + printable(why.substr(0, kMostErrorBytes)),
        {place_.rank}});
}

void Dispatcher::monitor() {
  Jobs jobs;
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    jobs.assign(pending_.begin(), pending_.end());
    pending_.remove_if([](const auto& job) { return job->done.load(); });
    lock.unlock();
    if (const SharedFailure failure = communicator_->failure()) {
      stop(failure);
      lock.lock();
      break;
    }
    const TimePoint now = Clock::now();
    const Leavers leavers = communicator_->leavers();
    for (const std::shared_ptr<Job>& job : jobs) {
      look_after(job, now);
      check_leavers(*job, leavers);
    }
    const bool quiet = jobs.empty();
    jobs.clear();
    lock.lock();
    monitor_dozes_ = quiet && pending_.empty();
    if (!stopping_)
      monitor_woken_.wait_for(lock, monitor_dozes_ ? kDozingInterval : kMonitorInterval);
  }
  // A device may use their tensors until its backend has been aborted.
  const std::list<std::shared_ptr<Job>> ended = std::exchange(pending_, {});
  std::vector<std::shared_ptr<Carrier>> carriers;
  for (const auto& [channel, worker] : workers_) {
    for (const auto& [device, carrier] : worker.carriers) carriers.push_back(carrier);
  }
  const bool failed = failure_ != nullptr;
  lock.unlock();
  if (!failed) return;
  for (const std::shared_ptr<Carrier>& carrier : carriers) carrier->abort();
  maker_.call("abort");
}

void Dispatcher::look_after(const std::shared_ptr<Job>& job, TimePoint now) {
  if (job->done) return;
  try {
    take_header(job);
    if (job->ready && job->carrier && job->device_has_finished()) {
      job->carrier->check();
      // An aborted kernel ends too, but by then the dispatcher has stopped.
      const std::scoped_lock lock(mutex_);
      return end(*job, failure_);
    }
  } catch (const std::exception& error) {
    return blame_backend(*job, error);
  }
  // The communicator sees to an overdue check, and names the ranks that it lacks.
  const bool checked = !job->check || (job->check->done() && !job->check->failure());
  if (checked && now >= job->deadline) fail_overdue(*job, job->timeout);
}

// A rank leaves only once its own jobs are done, so one that has not joined in never will.
void Dispatcher::check_leavers(const Job& job, const Leavers& leavers) {
  for (const auto& [peer, issued] : leavers) {
    if (job.done) return;
    const bool unreceived = job.call.kind == Kind::kSend && job.check && job.source == peer &&
                            !job.asked_for && job.outline->summary().bytes > 0;
    const bool uncalled =
        !job.call.is_transfer() && static_cast<const Collective&>(*job.outline).sequence >= issued;
    if (!unreceived && !uncalled) continue;
    fail({Cause::kPeer,
          job.describe() + " cannot finish, as " + name_rank(peer) + " has closed the group.",
          {peer}});
  }
}

void Dispatcher::fail_overdue(const Job& job, Duration waited) {
  if (job.done) return;
  std::vector<int> ranks;
  std::string why = "Every rank had called it, so one is stuck or slow in the backend.";
  if (job.call.is_transfer()) {
    const std::scoped_lock lock(mutex_);
    if (job.source >= 0) ranks = {job.source};
    why = "On this backend, a send ends only once it is received.";
  } else if (!job.check) {
    why = "With options={\"check\": True}, this error would name the ranks that are missing.";
  }
  fail({Cause::kDeadline,
        job.describe() + " did not finish " + within_timeout(waited) + " on the backend \"" +
            job.backend + "\". " + why,
        ranks});
}

void Dispatcher::fail(const Failure& failure) {
  communicator_->fail(failure, place_.epoch);
  const SharedFailure first = communicator_->failure();
  stop(first ? first : named(failure.cause(), failure.what()));
}

void Dispatcher::stop(const SharedFailure& failure) {
  std::unique_lock lock(mutex_);
  if (!std::exchange(stopping_, true)) failure_ = failure;
  const SharedFailure cause = failure_ ? failure_ : named(Cause::kClosed, "it has been closed.");
  const Jobs jobs(pending_.begin(), pending_.end());
  monitor_woken_.notify_one();
  for (auto& [channel, worker] : workers_) worker.woken.notify_one();
  lock.unlock();
  for (const std::shared_ptr<Job>& job : jobs) finish(*job, cause);
}

}  // namespace pgsdk::backends
