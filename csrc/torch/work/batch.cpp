#include "torch/work/batch.h"

#include <algorithm>

#include "torch/work/futures.h"

namespace pgsdk {
namespace {

class Batch final : public c10d::Work {
 public:
  explicit Batch(std::vector<WorkPointer> parts)
      : c10d::Work(-1, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    finish_all(parts_, timeout_from_torch(timeout));
    return true;
  }

  void synchronize() override {
    for (const WorkPointer& part : parts_) part->synchronize();
  }

  void blockCurrentStream() override {
    for (const WorkPointer& part : parts_) part->blockCurrentStream();
  }

  bool isCompleted() override {
    return std::ranges::all_of(parts_, [](const auto& part) { return part->isCompleted(); });
  }

  bool isSuccess() const override {
    return std::ranges::all_of(parts_, [](const auto& part) { return part->isSuccess(); });
  }

  std::exception_ptr exception() const override {
    const auto failed =
        std::ranges::find_if(parts_, [](const auto& part) { return !!part->failure(); });
    return failed == parts_.end() ? nullptr : (*failed)->exception();
  }

  std::vector<at::Tensor> result() override {
    wait(kNoTimeout);
    std::vector<at::Tensor> outputs;
    for (const WorkPointer& part : parts_)
      std::ranges::move(part->result(), back_inserter(outputs));
    return outputs;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    std::vector<FuturePointer> futures;
    futures.reserve(parts_.size());
    for (const WorkPointer& part : parts_) futures.push_back(part->getFuture());
    return after_all(std::move(futures));
  }

 private:
  std::vector<WorkPointer> parts_;
};

}  // namespace

// torch leaves a batch open if its block raises, so an open one is no error: it is dropped.
void Batches::open() {
  std::vector<WorkPointer> dropped;
  const std::scoped_lock lock(mutex_);
  dropped.swap(open_[std::this_thread::get_id()]);
  any_open_ = true;
}

bool Batches::is_open() {
  const std::scoped_lock lock(mutex_);
  return open_.contains(std::this_thread::get_id());
}

void Batches::add(const WorkPointer& work) {
  const std::scoped_lock lock(mutex_);
  const auto batch = open_.find(std::this_thread::get_id());
  if (batch != open_.end()) batch->second.push_back(work);
}

c10::intrusive_ptr<c10d::Work> Batches::close() {
  const std::scoped_lock lock(mutex_);
  auto batch = open_.extract(std::this_thread::get_id());
  if (!batch) refuse("this thread has not started coalescing.");
  any_open_ = !open_.empty();
  return c10::make_intrusive<Batch>(std::move(batch.mapped()));
}

}  // namespace pgsdk
