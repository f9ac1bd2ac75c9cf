#pragma once

#include "torch/backends/dispatcher.h"
#include "torch/work/work.h"

namespace pgsdk::backends {

// torch's view of a job. Thread-safe.
class BackendWork final : public Work {
 public:
  BackendWork(std::shared_ptr<Dispatcher> dispatcher, Dispatcher::Submitted submitted);

  void finish_within(std::optional<Duration> timeout) override;
  // Only a recv that nothing has matched can be withdrawn.
  void cancel() override;
  c10::intrusive_ptr<c10::ivalue::Future> watch() override;
  SharedFailure failure() const override { return job_->done ? job_->failure : nullptr; }
  std::string describe() const override;

  bool isCompleted() override;
  bool isSuccess() const override { return job_->done && !job_->failure; }
  void synchronize() override { settle(std::nullopt); }
  void blockCurrentStream() override { settle(std::nullopt); }
  int sourceRank() const override;
  std::vector<at::Tensor> result() override;

 private:
  // Waits as `finish_within` does, but leaves a failure for others to report.
  void settle(std::optional<Duration> timeout);

  std::shared_ptr<Dispatcher> dispatcher_;
  JobPointer job_;
  std::shared_ptr<Promise> promise_;
};

}  // namespace pgsdk::backends
