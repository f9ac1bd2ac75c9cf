#include "torch/work.h"

#include "core/transfer.h"
#include "torch/gil.h"
#include "torch/profiling.h"

namespace pgsdk {

Work::Work(std::shared_ptr<Communicator> communicator, std::shared_ptr<Operation> operation,
           c10d::OpType type)
    : c10d::Work(communicator->place().rank, type),
      communicator_(std::move(communicator)),
      operation_(std::move(operation)) {}

void Work::submit(Duration timeout) {
  operation_->timeout = timeout;
  const ProfilerSpan span(operation_.get());
  communicator_->submit(operation_);
}

void Work::finish_within(std::optional<Duration> timeout) {
  if (!operation_->done() && !communicator_->wait_briefly(*operation_)) {
    const ProfilerSpan span(nullptr);
    const WithoutGil released;
    communicator_->wait(*operation_, timeout, check_signals);
  }
  // Whoever has waited expects the future to be complete too.
  if (has_future_) {
    const WithoutGil released;
    tensors().notify(operation_->failure());
    tensors().future->wait();
  }
  if (const SharedFailure known = failure()) throw Failure(*known);
}

SharedFailure Work::failure() const {
  if (!operation_->done()) return nullptr;
  return operation_->failure() || outcome() == nullptr ? operation_->failure()
                                                       : outcome()->settle();
}

bool Work::isCompleted() {
  if (!communicator_->poll(*operation_)) return false;
  failure();  // has an outcome write the outputs
  return true;
}

bool Work::wait(std::chrono::milliseconds timeout) {
  finish_within(timeout_from_torch(timeout));
  return true;
}

std::optional<bool> Work::agreed() const {
  const Vote* vote = tensors().vote;
  return vote != nullptr && isSuccess() ? std::optional(vote->agreed) : std::nullopt;
}

std::string Work::describe() const {
  // The progress thread may be writing the source of a pending recv.
  if (!operation_->done() && operation_->type == Operation::Type::kRecv) return "recv, pending";
  const char* state = !operation_->done() ? "pending" : failure() ? "failed" : "done";
  return operation_->describe() + ", " + state;
}

std::exception_ptr Work::exception() const {
  const SharedFailure known = failure();
  return known ? std::make_exception_ptr(*known) : nullptr;
}

int Work::sourceRank() const {
  if (operation_->type != Operation::Type::kRecv || !isSuccess()) {
    refuse("only a recv that has finished has a source rank.");
  }
  return static_cast<const Transfer&>(*operation_).peer;
}

std::vector<at::Tensor> Work::result() {
  finish_within(std::nullopt);
  return tensors().results();
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  const WithoutGil released;  // letting go of tensors under the lock may need it
  const std::scoped_lock lock(mutex_);
  if (!has_future_) {
    c10::TypePtr type = c10::ListType::ofTensors();
    if (tensors().vote != nullptr) type = c10::BoolType::get();
    if (outcome() != nullptr && outcome()->is_object()) type = c10::PyObjectType::get();
    tensors().future = c10::make_intrusive<c10::ivalue::Future>(type);
    if (!communicator_->watch(*operation_)) tensors().notify(operation_->failure());
    has_future_ = true;
  }
  return tensors().future;
}

uint64_t Work::getSequencenumber() const {
  if (operation_->type != Operation::Type::kCollective) return 0;
  return static_cast<const Collective&>(*operation_).sequence;
}

}  // namespace pgsdk
