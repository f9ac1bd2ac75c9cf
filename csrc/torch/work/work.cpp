#include "torch/work/work.h"

#include "core/common/text.h"
#include "core/p2p/transfer.h"
#include "torch/util/gil.h"
#include "torch/util/profiling.h"

namespace pgsdk {
namespace {

c10d::OpType op_type_of(const Signature& signature) {
  using enum c10d::OpType;
  static constexpr std::array kTypes = {ALLREDUCE, REDUCE, REDUCE_SCATTER, BROADCAST,
                                        ALLGATHER, GATHER, SCATTER,        ALLTOALL,
                                        BARRIER,   SEND,   RECV,           UNKNOWN};
  if (signature.kind == CallKind::kRecv && !signature.peer) return RECVANYSOURCE;
  return kTypes.at(static_cast<size_t>(signature.kind));
}

}  // namespace

SharedFailure cancelled_recv() {
  return std::make_shared<const Failure>(
      Cause::kAborted,
      "this recv was withdrawn, as an await on it was cancelled. Its message goes to the next "
      "recv, and the group is still usable.");
}

Work::Work(std::shared_ptr<Communicator> communicator, std::shared_ptr<Operation> operation,
           const Signature& signature)
    : c10d::Work(communicator->membership().rank, op_type_of(signature)),
      communicator_(std::move(communicator)),
      operation_(std::move(operation)),
      signature_(signature) {}

void finish_all(std::span<const WorkPointer> works, std::optional<Duration> timeout) {
  const TimePoint deadline = timeout ? Clock::now() + *timeout : kNever;
  std::exception_ptr first;
  for (const WorkPointer& work : works) {
    try {
      work->finish_within(timeout);
    } catch (const Failure&) {
      if (!first) first = std::current_exception();
    }
    if (timeout) timeout = std::max(deadline - Clock::now(), Duration(1));
  }
  if (first) std::rethrow_exception(first);
}

void Work::submit(Duration timeout, Work* second, Duration patience) {
  for (Work* work : {this, second}) {
    if (work == nullptr) break;
    work->operation_->timeout = timeout;
    // Relaxed, here and below: `cancel` only asks about what its own thread has done, or about what
    // the GIL has ordered.
    work->result_seen_.store(false, std::memory_order_relaxed);
  }
  const ProfilerSpan span(operation_.get());
  if (second == nullptr) return communicator_->submit(operation_, nullptr, patience);
  const ProfilerSpan second_span(second->operation_.get());
  communicator_->submit(operation_, second->operation_, patience);
}

void Work::time_as_in_torch(GroupTimeout group_timeout) {
  const bool collective = operation_->type == Operation::Type::kCollective;
  operation_->countdown =
      collective ? Operation::Countdown::kFromTurn : Operation::Countdown::kFromWait;
  group_timeout_ = std::move(group_timeout);
}

void Work::block(std::optional<Duration> timeout) {
  const ProfilerSpan span(nullptr);
  const WithoutGil released;
  if (operation_->countdown == Operation::Countdown::kFromWait) {
    return communicator_->wait(*operation_, timeout.value_or(*group_timeout_), check_signals);
  }
  if (operation_->countdown == Operation::Countdown::kFromCall || !timeout) {
    return communicator_->wait(*operation_, timeout, check_signals);
  }
  if (communicator_->wait_for(*operation_, *timeout, check_signals)) return;
  throw Failure(Cause::kDeadline, "the wait for " + operation_->describe() + " did not end " +
                                      within_timeout(*timeout) + ". The operation goes on.");
}

void Work::finish_within(std::optional<Duration> timeout) {
  if (!operation_->done() && !communicator_->wait_briefly(*operation_)) block(timeout);
  result_seen_.store(true, std::memory_order_relaxed);
  if (group_timeout_) synchronize();  // This takes it out of torch's registry of pending works.
  // Whoever has waited expects the future to be complete too.
  if (has_future_) {
    const WithoutGil released;
    tensors().notify(operation_->failure());
    tensors().future->wait();
  }
  if (const SharedFailure known = failure()) throw Failure(*known);
}

void Work::cancel() {
  if (operation_->type != Operation::Type::kRecv || result_seen_.load(std::memory_order_relaxed))
    return;
  auto& recv = static_cast<Transfer&>(*operation_);
  if (recv.done() && recv.failure()) return;
  if (recv.done() && !recv.object && !Tensors::still_backs(tensors().results()[0], recv.array))
    return;
  if (cancelled_.exchange(true)) return;
  const WithoutGil released;
  communicator_->cancel(recv, cancelled_recv());
}

void Work::release() {
  if (operation_->type != Operation::Type::kCollective) return;
  static_cast<Collective&>(*operation_).held = false;
  const WithoutGil released;
  communicator_->poll(*operation_);  // Nothing else would wake the engine.
}

SharedFailure Work::failure() const {
  if (!operation_->done()) return nullptr;
  if (cancelled_.load(std::memory_order_relaxed)) return cancelled_recv();
  return operation_->failure() || builder() == nullptr ? operation_->failure()
                                                       : builder()->settle();
}

bool Work::isCompleted() {
  if (!communicator_->poll(*operation_)) return false;
  failure();  // This has a result builder write the outputs.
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
  result_seen_.store(true, std::memory_order_relaxed);
  return watch();
}

c10::intrusive_ptr<c10::ivalue::Future> Work::watch() {
  const WithoutGil released;  // Releasing tensors under the lock may need the GIL.
  const std::scoped_lock lock(mutex_);
  if (!has_future_) {
    c10::TypePtr type = c10::ListType::ofTensors();
    if (tensors().vote != nullptr) type = c10::BoolType::get();
    if (builder() != nullptr && builder()->is_object()) type = c10::PyObjectType::get();
    tensors().future = c10::make_intrusive<c10::ivalue::Future>(type);
    std::optional<Duration> timeout;
    if (operation_->countdown == Operation::Countdown::kFromWait) timeout = *group_timeout_;
    if (!communicator_->watch(*operation_, timeout)) tensors().notify(operation_->failure());
    has_future_ = true;
  }
  return tensors().future;
}

uint64_t Work::getSequencenumber() const {
  if (operation_->type != Operation::Type::kCollective) return 0;
  return static_cast<const Collective&>(*operation_).sequence;
}

}  // namespace pgsdk
