#include "torch/work/sendrecv_work.h"

#include "torch/work/futures.h"

namespace pgsdk {
namespace {

class SendrecvWork final : public Work {
 public:
  SendrecvWork(WorkPointer send, WorkPointer recv)
      : Work(recv.get()), parts_{std::move(send), std::move(recv)} {}

  void finish_within(std::optional<Duration> timeout) override {
    // The recv comes last, as a wait that is interrupted must leave it free to be cancelled.
    finish_all(parts_, timeout);
  }
  void cancel() override { recv().cancel(); }

  SharedFailure failure() const override {
    if (!has_ended(send()) || !has_ended(recv())) return nullptr;
    return send().failure() ? send().failure() : recv().failure();
  }
  std::string describe() const override { return send().describe() + "; " + recv().describe(); }

  bool isCompleted() override { return send().isCompleted() && recv().isCompleted(); }
  bool isSuccess() const override { return send().isSuccess() && recv().isSuccess(); }
  int sourceRank() const override { return recv().sourceRank(); }
  void synchronize() override {
    for (const WorkPointer& part : parts_) part->synchronize();
  }
  void blockCurrentStream() override {
    for (const WorkPointer& part : parts_) part->blockCurrentStream();
  }
  std::vector<at::Tensor> result() override {
    finish_within(std::nullopt);
    return recv().result();
  }

  FuturePointer watch() override { return after_all({send().watch(), recv().watch()}); }
  FuturePointer getFuture() override { return after_all({send().watch(), recv().getFuture()}); }

 private:
  static bool has_ended(const Work& work) { return work.isSuccess() || work.failure(); }
  std::array<WorkPointer, 2> take_parts() override { return std::move(parts_); }
  Work& send() const { return *parts_[0]; }
  Work& recv() const { return *parts_[1]; }

  std::array<WorkPointer, 2> parts_;
};

}  // namespace

WorkPointer join_sendrecv(WorkPointer send, WorkPointer recv) {
  return c10::make_intrusive<SendrecvWork>(std::move(send), std::move(recv));
}

}  // namespace pgsdk
