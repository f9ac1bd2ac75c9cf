#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <memory>
#include <optional>

#include "core/engine/communicator.h"
#include "torch/util/tensors.h"

namespace pgsdk {

// torch says "no timeout" with zero or less. Long ones are cut so that deadlines cannot overflow.
inline std::optional<Duration> timeout_from_torch(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) return std::nullopt;
  return std::min<std::chrono::milliseconds>(timeout, std::chrono::days(20));
}

class WorkCache;

// What a call is, apart from its tensors.
struct Form {
  c10d::OpType type = c10d::OpType::UNKNOWN;
  ReduceOp op = ReduceOp::kSum;
  std::optional<int64_t> peer = std::nullopt;
  int64_t tag = 0;

  bool operator==(const Form& other) const = default;
};

// torch's view of an operation, which goes on whether or not this is kept. Thread-safe.
class Work : public c10d::Work {
 public:
  Work(std::shared_ptr<Communicator> communicator, std::shared_ptr<Operation> operation,
       c10d::OpType type);

  using GroupTimeout = std::shared_ptr<const std::atomic<Duration>>;

  void submit(Duration timeout);
  // Before `submit`. See `CallOptions::timed_as_in_torch`.
  void time_as_in_torch(GroupTimeout group_timeout);
  // Has it go to `cache` once it is dropped, for the next call of that form.
  void keep_for(std::weak_ptr<WorkCache> cache, const Form& form) {
    cache_ = std::move(cache);
    form_ = form;
  }

  // Throws the operation's failure.
  virtual void finish_within(std::optional<Duration> timeout);
  // Withdraws a recv whose result nobody has asked for, so that the next recv gets its message.
  // It does nothing to other operations. Needs the GIL.
  virtual void cancel();
  // The future, for one who only wants to hear of the end, and may yet `cancel`.
  virtual c10::intrusive_ptr<c10::ivalue::Future> watch();
  // Null while pending, and after success.
  virtual SharedFailure failure() const;
  Outcome* outcome() const { return tensors().outcome.get(); }
  // The result, if this is an `agree` that has finished.
  std::optional<bool> agreed() const;
  virtual std::string describe() const;

  bool wait(std::chrono::milliseconds timeout) override;
  bool isCompleted() override;
  bool isSuccess() const override { return operation_->done() && !failure(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;
  uint64_t getSequencenumber() const override;
  void abort() override { communicator_->abort("aborted an operation"); }

 private:
  friend class WorkCache;

  void block(std::optional<Duration> timeout);

  Tensors& tensors() const { return static_cast<Tensors&>(*operation_->attachment); }

  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<Operation> operation_;
  std::atomic<bool> has_future_ = false;
  std::atomic<bool> result_seen_ = false;
  std::atomic<bool> cancelled_ = false;
  GroupTimeout group_timeout_;  // if it is timed as in torch
  std::weak_ptr<WorkCache> cache_;
  Form form_;
};

SharedFailure cancelled_recv();

using WorkPointer = c10::intrusive_ptr<Work>;

}  // namespace pgsdk
