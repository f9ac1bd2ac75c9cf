#include "torch/backends/dispatcher.h"

#include <ATen/ops/empty.h>
#include <c10/util/ScopeExit.h>

#include <cstring>

#include "torch/backends/layouts.h"
#include "torch/util/profiling.h"

namespace pgsdk::backends {
namespace {

// How long `close` waits for the backends to close. After a failure, one may never return.
constexpr std::chrono::seconds kClosingTime(10);
constexpr std::chrono::milliseconds kShortClosingTime(500);

}  // namespace

Dispatcher::Dispatcher(std::shared_ptr<Communicator> communicator, std::string name, Routes routes,
                       pybind11::object factory)
    : table_(std::make_shared<JobTable>(std::move(communicator), std::move(name))),
      workers_(std::make_shared<Workers>(table_, std::move(factory))),
      watchdog_(std::make_shared<Watchdog>(table_, workers_)),
      routes_(std::move(routes)) {}

bool Dispatcher::native_on_cpu() const {
  const auto route = routes_.find(c10::DeviceType::CPU);
  return route != routes_.end() && route->second.backend == "native";
}

Dispatcher::Route& Dispatcher::route_for(const Job& job) {
  const auto route = routes_.find(job.device.type());
  if (route != routes_.end()) return route->second;
  std::string served;
  for (const auto& [device, each] : routes_) {
    served += (served.empty() ? "\"" : ", \"") + c10::DeviceTypeName(device, true) + "\"";
  }
  refuse("a tensor is on the device \"" + job.device.str() +
         "\", but this group has a backend only for " + served + ". Name one in backend={...}.");
}

JobPointer Dispatcher::submit(const Call& call, Duration timeout) {
  table_->communicator->check_process();
  if (call.options.staged != nullptr) {
    refuse("only the backend \"native\" takes this form of the call.");
  }
  auto job = std::make_shared<Job>(call, timeout);
  // An on_start hook runs under the lock below, and would wait for itself.
  thread_local const Dispatcher* submitting = nullptr;
  if (submitting == this) refuse("a hook cannot issue an operation on its own group.");
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(submitting, this)] { submitting = outer; });
  const std::scoped_lock in_order(table_->order);
  table_->check_open();

  Route none;
  Route& route = job->kind() == CallKind::kBarrier ? none : route_for(*job);
  if (call.options.restore && !job->device.is_cpu() && route.backend != "native") {
    refuse("on a device, only the backend \"native\" takes restore=True. Reduce a copy instead.");
  }
  Layouts layouts;
  job->operation = make_operation(call, table_->membership, layouts);
  job->operation->attachment = std::make_unique<Tensors>();
  job->backend = route.backend;
  job->pin();
  table_->claim_memory(*job);
  try {
    job->is_transfer() ? announce_transfer(*job, route) : announce_collective(*job, route);
  } catch (...) {
    const JobTable::Lock lock = table_->lock();
    job->use.reset();
    throw;
  }

  try {
    JobTable::Lock lock = table_->lock();
    if (!table_->add(lock, job)) return job;
    watchdog_->wake(lock);
    // A checked recv goes to a worker only once its header has come.
    if (job->kind() != CallKind::kRecv || !job->check) workers_->enqueue(lock, job);
  } catch (const std::exception& error) {
    // The other ranks have heard of the call by now, so it cannot just be refused.
    table_->fail(own_fault(table_->membership.rank, error));
    table_->finish(*job, table_->communicator->failure());
  }
  return job;
}

void Dispatcher::announce_collective(Job& job, Route& route) {
  // Making a backend blocks until all ranks do, so the first call always checks that they are
  // there.
  if (route.checked || !route.used) job.check = job.operation;
  auto& collective = static_cast<Collective&>(*job.operation);
  collective.check_only();
  collective.silent = !job.check;
  submit_to_core(job.operation, job.timeout);
  route.used = true;
}

void Dispatcher::announce_transfer(Job& job, const Route& route) {
  const Signature& signature = job.call.signature;
  const auto& transfer = static_cast<const Transfer&>(*job.operation);
  job.peer = transfer.peer;
  if (!route.checked) {
    if (signature.peer) return;
    refuse("a recv from any rank needs options={\"check\": True} with the backend \"" +
           route.backend + "\".");
  }
  SendHeader header(transfer);
  header.id = next_send_id_++;
  job.header = at::empty({sizeof header}, at::dtype(at::kByte).device(at::kCPU));
  std::memcpy(job.header.data_ptr(), &header, sizeof header);
  auto kept = std::make_unique<Tensors>();
  Array array = kept->output(job.header);
  array.dtype.name = SendHeader::kName;
  job.check = std::make_shared<Transfer>(transfer.type, table_->membership, std::move(array),
                                         signature.peer, signature.tag);
  job.check->attachment = std::move(kept);
  submit_to_core(job.check, job.timeout);
}

void Dispatcher::submit_to_core(const std::shared_ptr<Operation>& operation, Duration timeout) {
  operation->timeout = timeout;
  const ProfilerSpan span(operation.get());
  table_->communicator->submit(operation);
}

void Dispatcher::wait(const JobPointer& job, std::optional<Duration> timeout) {
  if (!job->done) table_->communicator->check_process();
  const TimePoint limit = timeout ? Clock::now() + *timeout : kNever;
  if (job->check && !job->check->done() && !job->done) {
    table_->communicator->wait(*job->check, timeout, check_signals);
  }
  if (job->check && job->check->done() && job->check->failure()) {
    table_->finish(*job, job->check->failure());
  }
  if (!job->done) workers_->enqueue_if_matched(job);
  JobTable::Lock lock = table_->lock();
  const auto over = [&] { return job->done || (job->ready && !timeout); };
  if (!table_->await(lock, limit, over)) {
    lock.unlock();
    table_->fail_overdue(*job, timeout.value_or(Duration()));
    lock.lock();
    table_->await(lock, kNever, over);
  }
  const std::shared_ptr<Promise> promise = job->promise;
  const SharedFailure failure = job->failure;
  const bool on_a_stream = !job->done;
  lock.unlock();
  if (on_a_stream) job->block_current_stream();
  // Whoever has waited expects the future to be complete too.
  if (promise) {
    promise->fulfill(failure);
    promise->future->wait();
  }
}

bool Dispatcher::poll(const JobPointer& job) {
  if (job->done) return true;
  if (job->check) table_->communicator->poll(*job->check);
  watchdog_->check(job, Clock::now());
  return job->done;
}

void Dispatcher::close(std::optional<Duration> patience) {
  Communicator& communicator = *table_->communicator;
  if (communicator.in_forked_child()) return;
  const auto give_up = [&] {
    communicator.abort("closed the group with work still pending");
    const SharedFailure failure = communicator.failure();
    table_->stop(failure ? failure : table_->named(Cause::kClosed, "it has been closed."));
  };
  const TimePoint due = patience ? Clock::now() + *patience : kNever;
  JobTable::Lock lock = table_->lock();
  table_->refuse_new_jobs(lock);
  if (!watchdog_->started(lock)) return;
  bool drained = false;
  try {
    drained = table_->await(lock, due, [&] { return table_->unfinished() == 0; });
  } catch (...) {
    give_up();
    throw;
  }
  lock.unlock();
  drained ? table_->stop(communicator.failure()) : give_up();
  lock.lock();
  const TimePoint now = Clock::now();
  const TimePoint limit =
      std::clamp(table_->failure(lock) ? now : due, now + kShortClosingTime, now + kClosingTime);
  table_->await(lock, limit, [&] { return table_->threads(lock) == 0; });
  lock.unlock();
  table_->drain_callbacks(due);
}

}  // namespace pgsdk::backends
