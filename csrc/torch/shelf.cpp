#include "torch/shelf.h"

#include <algorithm>

#include "core/overlap.h"

namespace pgsdk {
namespace {

constexpr size_t kMostWorks = 8;
constexpr size_t kMostTensorsInAWork = 512;

bool all_fit(std::span<const Array> arrays, at::TensorList tensors) {
  return std::ranges::equal(arrays, tensors, Tensors::fits);
}

}  // namespace

WorkPointer Shelf::take(const Form& form, at::TensorList outputs, at::TensorList inputs) {
  for (auto place = works_.end(); place != works_.begin();) {
    Work& shelved = **--place;
    if (shelved.form_ != form) continue;
    Operation& operation = *shelved.operation_;
    const Sides sides = operation.sides();
    if (!all_fit(sides.outputs, outputs) || !all_fit(sides.inputs, inputs)) continue;
    WorkPointer work = std::move(*place);
    works_.erase(place);
    if (operation.epoch != work->communicator_->place().epoch) return {};
    const bool moved = work->tensors().rebind(sides, outputs, inputs);
    if (moved && overlaps(sides.outputs, sides.inputs)) return {};
    operation.renew();
    return work;
  }
  return {};
}

void Shelf::drop(WorkPointer work) {
  if (work.use_count() > 1 || work->operation_.use_count() > 1 || work->has_future_) return;
  // Acquire: pairs with the release of each other reference, whose owner may have used the Work.
  std::atomic_thread_fence(std::memory_order_acquire);
  const std::shared_ptr<Shelf> shelf = work->shelf_.lock();
  if (!shelf || !work->operation_->done() || work->operation_->failure()) return;
  const Sides sides = work->operation_->sides();
  const size_t count = sides.outputs.size() + sides.inputs.size();
  if (count == 0 || count > kMostTensorsInAWork) return;
  work->tensors().release();  // first, as it may run Python code that uses the shelf
  std::vector<WorkPointer>& works = shelf->works_;
  if (works.size() == kMostWorks) works.erase(works.begin());
  works.push_back(std::move(work));
}

}  // namespace pgsdk
