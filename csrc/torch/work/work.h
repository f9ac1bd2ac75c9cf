#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <array>
#include <memory>
#include <optional>

#include "core/runtime/communicator.h"
#include "torch/tensors/tensors.h"

namespace pgsdk {

// torch says "no timeout" with zero or less. Long ones are cut so that deadlines cannot overflow.
inline std::optional<Duration> timeout_from_torch(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) return std::nullopt;
  return std::min<std::chrono::milliseconds>(timeout, std::chrono::days(20));
}

class WorkCache;

// torch's view of an operation, which goes on whether or not this is kept. Thread-safe.
class Work : public c10d::Work {
 public:
  Work(std::shared_ptr<Communicator> communicator, std::shared_ptr<Operation> operation,
       const Signature& signature);

  using GroupTimeout = std::shared_ptr<const std::atomic<Duration>>;

  // The last two are as in `Communicator::submit`.
  void submit(Duration timeout, Work* second = nullptr, Duration patience = {});
  // Whether it was made for the present membership of `communicator`.
  bool belongs_to(const Communicator& communicator) const {
    return communicator_.get() == &communicator &&
           operation_->epoch == communicator.membership().epoch;
  }
  // Whether it has succeeded, and nothing else can still ask about that. Only its sole owner may
  // call this and `renew`, which lets it be submitted again.
  bool is_spent() const;
  void renew() { operation_->renew(); }
  // Call this before `submit`. See `CallOptions::timed_as_in_torch`.
  void time_as_in_torch(GroupTimeout group_timeout);
  // Has it go to `cache` once it is dropped, for the next call that is alike.
  void keep_for(std::weak_ptr<WorkCache> cache) { cache_ = std::move(cache); }

  // Waits for the end, and throws the operation's failure.
  virtual void finish_within(std::optional<Duration> timeout);
  // Withdraws a recv whose result nobody has asked for, so that the next recv gets its message.
  // It does nothing to other operations. Needs the GIL.
  virtual void cancel();
  // Lets a collective that was issued as held start.
  void release();
  // The future, for a caller that only wants to hear of the end, and may yet `cancel`.
  virtual c10::intrusive_ptr<c10::ivalue::Future> watch();
  // Null while pending, and after success.
  virtual SharedFailure failure() const;
  ResultBuilder* builder() const { return tensors().builder.get(); }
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

 protected:
  // For a Work that stands for `other` and more.
  explicit Work(const Work* other)
      : Work(other->communicator_, other->operation_, other->signature_) {}

 private:
  friend class WorkCache;

  // Gives up the Works that it stands for, when it is dropped.
  virtual std::array<c10::intrusive_ptr<Work>, 2> take_parts() { return {}; }

  void block(std::optional<Duration> timeout);

  Tensors& tensors() const { return static_cast<Tensors&>(*operation_->attachment); }

  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<Operation> operation_;
  const Signature signature_;
  std::atomic<bool> has_future_ = false;
  std::atomic<bool> result_seen_ = false;
  std::atomic<bool> cancelled_ = false;
  GroupTimeout group_timeout_;  // Set if it is timed as in torch.
  std::weak_ptr<WorkCache> cache_;
};

SharedFailure cancelled_recv();

using WorkPointer = c10::intrusive_ptr<Work>;

// Waits for each of them, and only then throws the first failure, so that none still touches its
// tensors.
void finish_all(std::span<const WorkPointer> works, std::optional<Duration> timeout);

inline bool Work::is_spent() const {
  if (operation_.use_count() > 1 || has_future_ || cancelled_) return false;
  // Acquire: pairs with the release of each other reference, whose owner may have used the Work.
  std::atomic_thread_fence(std::memory_order_acquire);
  return operation_->done() && !operation_->failure();
}

}  // namespace pgsdk
