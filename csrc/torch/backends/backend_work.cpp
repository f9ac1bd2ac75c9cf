#include "torch/backends/backend_work.h"

#include "torch/util/gil.h"

namespace pgsdk::backends {

BackendWork::BackendWork(std::shared_ptr<Dispatcher> dispatcher, Dispatcher::Submitted submitted)
    : Work(dispatcher->table().communicator,
           submitted.job->check ? submitted.job->check : submitted.job->operation,
           submitted.job->call.signature),
      dispatcher_(std::move(dispatcher)),
      job_(std::move(submitted.job)),
      promise_(std::move(submitted.promise)) {}

void BackendWork::settle(std::optional<Duration> timeout) {
  const WithoutGil released;
  dispatcher_->wait(job_, timeout);
  // Whoever has waited expects the future to be complete too.
  if (promise_->watched && !promise_->future->completed()) {
    promise_->fulfill(failure());
    promise_->future->wait();
  }
  Work::synchronize();  // This takes it out of torch's registry of pending works.
}

void BackendWork::finish_within(std::optional<Duration> timeout) {
  settle(timeout);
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

int BackendWork::sourceRank() const {
  if (job_->kind() != CallKind::kRecv || !job_->ready || failure()) {
    refuse("only a recv that has finished has a source rank.");
  }
  return job_->peer;
}

std::vector<at::Tensor> BackendWork::result() {
  finish_within(std::nullopt);
  return promise_->results;
}

c10::intrusive_ptr<c10::ivalue::Future> BackendWork::watch() {
  const WithoutGil released;
  const SharedFailure known = failure();
  if (!known || promise_->watched) {
    dispatcher_->table().watch(*job_, promise_);
    return promise_->future;
  }
  // The promise may have been fulfilled at the launch, before the failure.
  FuturePointer failed = promise_->future->createInstance(c10::ListType::ofTensors());
  failed->setError(std::make_exception_ptr(*known));
  return failed;
}

}  // namespace pgsdk::backends
