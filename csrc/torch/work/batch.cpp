#include "torch/work/batch.h"

#include <algorithm>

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
    using Future = c10::ivalue::Future;
    c10::List<c10::intrusive_ptr<Future>> futures(
        c10::FutureType::create(c10::ListType::ofTensors()));
    for (const WorkPointer& part : parts_) futures.push_back(part->getFuture());
    const auto join = [futures](Future& all) {
      all.value();  // This throws the error of any part.
      std::vector<at::Tensor> outputs;
      for (size_t i = 0; i < futures.size(); ++i) {
        const c10::IValue value = futures.get(i)->value();
        if (value.isTensorList()) std::ranges::move(value.toTensorVector(), back_inserter(outputs));
      }
      return c10::IValue(outputs);
    };
    return c10::collectAll(futures)->then(join, c10::ListType::ofTensors());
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
