#include "torch/backends/backend_work.h"

#include "torch/util/gil.h"

namespace pgsdk::backends {

BackendWork::BackendWork(std::shared_ptr<Dispatcher> dispatcher, JobPointer job)
    : Work(dispatcher->table().communicator, job->check ? job->check : job->operation,
           job->call.signature),
      dispatcher_(std::move(dispatcher)),
      job_(std::move(job)) {}

void BackendWork::finish_within(std::optional<Duration> timeout) {
  {
    const WithoutGil released;
    dispatcher_->wait(job_, timeout);
  }
  if (const SharedFailure known = failure()) throw Failure(*known);
}

void BackendWork::cancel() {
  if (job_->kind() != CallKind::kRecv || !job_->check) return;
  const WithoutGil released;
  dispatcher_->table().communicator->withdraw(static_cast<Transfer&>(*job_->check),
                                              cancelled_recv());
  dispatcher_->poll(job_);
}

std::string BackendWork::describe() const {
  return job_->operation->describe() + (!job_->done ? ", pending"
                                        : failure() ? ", failed"
                                                    : ", done");
}

bool BackendWork::isCompleted() {
  const WithoutGil released;
  return dispatcher_->poll(job_);
}

void BackendWork::synchronize() {
  if (job_->ready && !job_->done) job_->block_current_stream();
}

int BackendWork::sourceRank() const {
  if (job_->kind() != CallKind::kRecv || !job_->ready || failure()) {
    refuse("only a recv that has finished has a source rank.");
  }
  return job_->peer;
}

std::vector<at::Tensor> BackendWork::result() {
  finish_within(std::nullopt);
  return job_->results;
}

c10::intrusive_ptr<c10::ivalue::Future> BackendWork::watch() {
  const WithoutGil released;
  return dispatcher_->table().promise(*job_)->future;
}

}  // namespace pgsdk::backends
