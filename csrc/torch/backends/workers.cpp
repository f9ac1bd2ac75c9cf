#include "torch/backends/workers.h"

#include <ATen/ops/full.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstring>
#include <future>

#include "core/common/text.h"
#include "torch/backends/compose.h"
#include "torch/backends/make_adapter.h"

namespace pgsdk::backends {
namespace {

const SendHeader& header_of(const Job& job) {
  return *static_cast<const SendHeader*>(job.header.const_data_ptr());
}

}  // namespace

void Workers::enqueue(JobTable::Lock& lock, const JobPointer& job) {
  Worker& worker = worker_for(lock, *job);
  const auto adapter = worker.adapters.find(job->device.type());
  // A job with nothing to wait for is launched by its caller, as in torch. So launches on several
  // groups keep the program's order.
  if (!job->check && !worker.busy && worker.queue.empty() && adapter != worker.adapters.end() &&
      adapter->second->on_device) {
    worker.busy = true;
    lock.unlock();
    run(worker, job);
    lock.lock();
    worker.busy = false;
    if (!table_->stopped(lock)) return;
  } else {
    worker.queue.push_back(job);
  }
  worker.woken.notify_one();
}

void Workers::enqueue_if_matched(const JobPointer& job) {
  if (job->kind() != CallKind::kRecv || !job->check || !job->check->done()) return;
  if (job->check->failure()) return table_->finish(*job, job->check->failure());
  const int rank = table_->membership.rank;
  const int source = static_cast<const Transfer&>(*job->check).peer;
  const SendHeader expected(static_cast<const Transfer&>(*job->operation));
  const SendHeader& sent = header_of(*job);
  if (sent.bytes != expected.bytes || sent.layout != expected.layout) {
    const std::string layout(sent.layout.data(), strnlen(sent.layout.data(), sent.layout.size()));
    return table_->fail({Cause::kMismatch,
                         name_rank(source) + " sent " + printable(layout) + ", but " +
                             name_rank(rank) + " called " + job->describe() +
                             ". Both must pass the same dtype and shape. No tensor was changed.",
                         {std::min(source, rank), std::max(source, rank)}});
  }
  JobTable::Lock lock = table_->lock();
  if (table_->stopped(lock) || std::exchange(job->queued, true)) return;
  job->peer = source;
  enqueue(lock, job);
}

Workers::Key Workers::key_of(const Job& job) const {
  if (!job.is_transfer() || job.grouping == Job::Grouping::kBatch) return {};
  const int rank = table_->membership.rank;
  const bool first =
      job.grouping == Job::Grouping::kByPeer ? rank < job.peer : job.kind() == CallKind::kSend;
  return {job.device.type(), first ? rank : job.peer, first ? job.peer : rank};
}

JobPointer Workers::take_group(std::vector<JobPointer>& transfers) const {
  const auto key = [this](const JobPointer& job) { return key_of(*job); };
  JobPointer leader = std::ranges::min(transfers, {}, key);
  std::erase_if(transfers, [&](const JobPointer& job) {
    if (key(job) != key(leader)) return false;
    if (job != leader) leader->companions.push_back(job);
    return true;
  });
  return leader;
}

Workers::Worker& Workers::worker_for(const JobTable::Lock& lock, const Job& job) {
  const Key key = key_of(job);
  const auto [entry, added] = workers_.try_emplace(key);
  Worker& worker = entry->second;
  if (added) {
    worker.key = key;
    table_->spawn(lock, "pgsdk-backend", worker.woken,
                  [self = shared_from_this(), &worker] { self->serve(worker); });
  }
  return worker;
}

void Workers::serve(Worker& worker) {
  JobTable::Lock lock = table_->lock();
  while (true) {
    worker.woken.wait(
        lock, [&] { return !worker.busy && (table_->stopped(lock) || !worker.queue.empty()); });
    if (worker.queue.empty()) break;
    JobPointer job = std::move(worker.queue.front());
    worker.queue.pop_front();
    worker.busy = true;
    lock.unlock();
    run(worker, std::move(job));
    lock.lock();
    worker.busy = false;
  }
  const auto adapters = std::exchange(worker.adapters, {});
  const bool failed = table_->failure(lock) != nullptr;
  lock.unlock();
  for (const auto& [device, adapter] : adapters) {
    if (failed) adapter->abort();
    adapter->close();
  }
}

void Workers::abort_backends() {
  std::vector<std::shared_ptr<Adapter>> adapters;
  JobTable::Lock lock = table_->lock();
  for (const auto& [key, worker] : workers_) {
    for (const auto& [device, adapter] : worker.adapters) adapters.push_back(adapter);
  }
  lock.unlock();
  // An abort of NCCL's waits for the device, where a kernel of the next backend may be stuck.
  std::vector<std::future<void>> aborts;
  aborts.reserve(adapters.size());
  for (const std::shared_ptr<Adapter>& adapter : adapters) {
    aborts.push_back(
        std::async(std::launch::async | std::launch::deferred, &Adapter::abort, adapter));
  }
  close_stores();
  for (const std::future<void>& each : aborts) each.wait();
}

void Workers::run(Worker& worker, JobPointer job) {
  if (job->done) return;
  try {
    if (job->check && !job->is_transfer()) {
      table_->communicator->wait(*job->check, std::nullopt, nullptr);
      if (job->check->failure()) return table_->stop(job->check->failure());
    }
    if (job->kind() == CallKind::kBarrier) {
      await_earlier(*job);
      return table_->finish(*job, nullptr);
    }
    const std::shared_ptr<Adapter> adapter = adapter_for(worker, *job);
    if (job->done) return;
    if (job->is_transfer()) {
      if (job->check) job = exchange_id(worker, *adapter, job);
      job->asked_for = true;
    }
    const std::optional<c10::Stream> stream = stream_for(worker, *job);
    if (!adapter->on_device) {
      return job->run_on_host(*adapter, stream,
                              [&] { table_->end(table_->lock(), *job, nullptr); });
    }
    std::vector<JobPointer> group = std::exchange(job->companions, {});
    group.insert(group.begin(), job);
    Job::launch(group, *adapter, stream);
    for (const JobPointer& each : group) table_->note_launch(*each, adapter, stream);
  } catch (const Unsupported&) {
    const char* instead = job->is_transfer() ? "" : " for these arguments, nor send and recv";
    table_->finish(*job, table_->named(Cause::kUsage, "the backend \"" + job->backend +
                                                          "\" has no " + name_of(job->kind()) +
                                                          instead + ", so it cannot run " +
                                                          job->operation->describe() + "."));
  } catch (const std::exception& error) {
    table_->blame_backend(*job, error);
  }
}

std::shared_ptr<Adapter> Workers::adapter_for(Worker& worker, const Job& job) {
  const c10::DeviceType device = job.device.type();
  {
    const JobTable::Lock lock = table_->lock();
    const auto known = worker.adapters.find(device);
    if (known != worker.adapters.end()) return known->second;
  }
  std::vector<int> pair;
  if (worker.key.from >= 0) pair = {worker.key.from, worker.key.to};
  const c10::OptionalStreamGuard guard(stream_for(worker, job));  // It sets the current device too.
  const double seconds = std::chrono::duration<double>(job.timeout).count();
  std::shared_ptr<Adapter> adapter = factory_.call("make", make_adapter, job.device, pair, seconds);
  const JobTable::Lock lock = table_->lock();
  return worker.adapters[device] = adapter;
}

// Recvs may be matched in another order than that of the sends, so the receiver says which send it
// wants next. Returns the job to run now.
JobPointer Workers::exchange_id(Worker& worker, Adapter& adapter, JobPointer job) {
  const c10::OptionalStreamGuard guard(stream_for(worker, *job));
  const at::Tensor id = at::full({1}, static_cast<int64_t>(header_of(*job).id), at::kLong)
                            .to(adapter.on_device ? job->device : at::Device(at::kCPU));
  const bool asking = job->kind() == CallKind::kRecv;
  perform(adapter, transfer_step(asking ? CallKind::kSend : CallKind::kRecv, id,
                                 1 - adapter.membership.rank, job->deadline));
  if (asking) return job;
  const auto wanted = static_cast<uint64_t>(id.cpu().item<int64_t>());
  if (wanted == header_of(*job).id) return job;
  // The wanted send's header may have gone out just before its job is queued.
  const std::scoped_lock in_order(table_->order);
  const JobTable::Lock lock = table_->lock();
  const auto found =
      std::ranges::find(worker.queue, wanted, [](auto& each) { return header_of(*each).id; });
  if (found == worker.queue.end()) {
    throw std::runtime_error("it delivered bytes that were not sent.");
  }
  JobPointer next = std::move(*found);
  worker.queue.erase(found);
  worker.queue.push_front(std::move(job));
  return next;
}

std::optional<c10::Stream> Workers::stream_for(Worker& worker, const Job& job) {
  if (!has_streams(job.device)) return std::nullopt;
  const std::pair key(job.device.type(), job.device.index());
  if (!worker.streams.contains(key)) {
    // The program's and NCCL's own streams seldom come from the pool of high priority.
    const c10::impl::VirtualGuardImpl device(job.device.type());
    worker.streams.emplace(key, device.getStreamFromGlobalPool(job.device, true));
  }
  return worker.streams.at(key);
}

void Workers::await_earlier(const Job& barrier) {
  while (!barrier.done) {
    JobTable::Lock lock = table_->lock();
    const std::list<JobPointer>& jobs = table_->jobs(lock);
    const auto first = std::ranges::find_if(
        jobs, [](const JobPointer& job) { return !job->done && !job->is_transfer(); });
    if (first == jobs.end() || first->get() == &barrier) return;
    const JobPointer earlier = *first;  // NOLINT(*-copy-initialization): the list may drop it
    lock.unlock();
    table_->await_end(*earlier, kNever);
  }
}

}  // namespace pgsdk::backends
