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
constexpr std::chrono::milliseconds kFailureInterval(20);

// The core refuses a send to oneself, but a batch of NCCL's may hold one. Its operation is only
// described, so it is made as if for a further rank.
Membership membership_for(const Job& job, Membership own) {
  if (job.grouping != Job::Grouping::kBatch || job.call.signature.peer != own.rank) return own;
  return {own.size, own.size + 1, own.epoch};
}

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
  if (route != routes_.end()) {
    const at::Device bound = route->second.device.value_or(job.device);
    if (bound == job.device) return route->second;
    refuse("a tensor is on the device \"" + job.device.str() +
           "\", but this rank has used NCCL on \"" + bound.str() +
           "\". Move the tensor there, or make a group for each device.");
  }
  std::string served;
  for (const auto& [device, each] : routes_) {
    served += (served.empty() ? "\"" : ", \"") + c10::DeviceTypeName(device, true) + "\"";
  }
  refuse("a tensor is on the device \"" + job.device.str() +
         "\", but this group has a backend only for " + served + ". Name one in backend={...}.");
}

Dispatcher::Submitted Dispatcher::submit(const Call& call, Duration timeout, bool in_batch) {
  Submitted submitted = add_job(call, timeout, in_batch);
  const Job& job = *submitted.job;
  if (job.grouping == Job::Grouping::kByPeer && !call.options.awaits_recv) launch_held();
  if (job.backend == "nccl" && !job.is_transfer()) await_launch(job);
  return submitted;
}

void Dispatcher::launch_held() {
  while (true) {
    std::unique_lock in_order(table_->order);
    const auto held = held_.find(std::this_thread::get_id());
    if (held == held_.end()) return;
    const JobPointer leader = workers_->take_group(held->second);
    if (held->second.empty()) held_.erase(held);
    enqueue(leader);
    in_order.unlock();
    await_launch(*leader);
  }
}

void Dispatcher::await_launch(const Job& job) {
  JobTable::Lock lock = table_->lock();
  table_->await(lock, kNever, [&] { return job.ready.load(); });
}

void Dispatcher::enqueue(const JobPointer& job) {
  try {
    JobTable::Lock lock = table_->lock();
    if (!table_->stopped(lock)) workers_->enqueue(lock, job);
  } catch (const std::exception& error) {
    table_->fail(own_fault(table_->membership.rank, error));
  }
}

Dispatcher::Submitted Dispatcher::add_job(const Call& call, Duration timeout, bool in_batch) {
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
  if (job->is_transfer() && route.is_nccl() && !route.checked) {
    job->grouping = in_batch ? Job::Grouping::kBatch : Job::Grouping::kByPeer;
  }
  Layouts layouts;
  job->operation = make_operation(call, membership_for(*job, table_->membership), layouts);
  job->operation->attachment = std::make_unique<Tensors>();
  job->backend = route.backend;
  Submitted submitted{job, job->make_promise()};
  job->pin();
  // The transfers of a batch may share memory, as those that warm up torch's pipelines do.
  if (job->grouping != Job::Grouping::kBatch) table_->claim_memory(*job);
  try {
    job->is_transfer() ? announce_transfer(*job, route) : announce_collective(*job, route);
  } catch (...) {
    const JobTable::Lock lock = table_->lock();
    job->use.reset();
    throw;
  }
  if (route.is_nccl()) route.device = job->device;

  try {
    const JobTable::Lock lock = table_->lock();
    if (!table_->add(lock, job)) return submitted;
    watchdog_->wake(lock);
    if (job->grouping != Job::Grouping::kNone) held_[std::this_thread::get_id()].push_back(job);
  } catch (const std::exception& error) {
    // The other ranks have heard of the call by now, so it cannot just be refused.
    table_->fail(own_fault(table_->membership.rank, error));
    table_->finish(*job, table_->communicator->failure());
  }
  // A checked recv goes to a worker only once its header has come.
  const bool unmatched = job->kind() == CallKind::kRecv && job->check;
  if (job->grouping == Job::Grouping::kNone && !unmatched) enqueue(job);
  return submitted;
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
  if (job->grouping != Job::Grouping::kNone && !job->ready) launch_held();
  if (job->check && !job->check->done() && !job->done) {
    table_->communicator->wait(*job->check, timeout, check_signals);
  }
  if (job->check && job->check->done() && job->check->failure()) {
    table_->finish(*job, job->check->failure());
  }
  if (!job->done) workers_->enqueue_if_matched(job);
  if (timeout && !table_->await_end(*job, limit)) {
    table_->fail_overdue(*job, *timeout);
    table_->await_end(*job, kNever);
  }
  await_launch(*job);
  const bool done = job->done;
  const bool failed = done && job->failure;
  // After a failure too, as the device writes to the tensors until its backend has been aborted.
  if (job->adapter && (failed || !done)) job->block_current_stream();
  // The allocator gives freed memory to the next tensor on its stream, which must be waiting.
  if (done ? !failed : job->was_called_on_current_stream()) job->release();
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
  bool failed = table_->failure(lock) != nullptr;
  TimePoint limit = std::clamp(failed ? now : due, now + kShortClosingTime, now + kClosingTime);
  const auto closed = [&] { return table_->threads(lock) == 0; };
  while (!table_->await(lock, Clock::now() + kFailureInterval, closed) && Clock::now() < limit) {
    lock.unlock();
    check_signals();
    // A backend may be waiting for its peers to close, and one of them may die instead.
    if (!failed && communicator.failure()) {
      failed = true;
      workers_->close_stores();
      limit = std::min(limit, Clock::now() + kShortClosingTime);
    }
    lock.lock();
  }
  lock.unlock();
  table_->drain_callbacks(due);
}

}  // namespace pgsdk::backends
