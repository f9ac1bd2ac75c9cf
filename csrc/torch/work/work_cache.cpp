#include "torch/work/work_cache.h"

#include <algorithm>

#include "core/memory/overlap.h"

namespace pgsdk {
namespace {

constexpr size_t kMaxTensorsInAWork = 256;

// `shape` is that of the call's first tensor.
size_t hash_of(const Signature& signature, std::span<const int64_t> shape) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15ULL;
  uint64_t hash =
      (static_cast<uint64_t>(signature.kind) << 8U) + static_cast<uint64_t>(signature.op);
  for (const int64_t value : {signature.peer.value_or(-1), signature.tag})
    hash = (hash * kOdd) + value;
  for (const int64_t extent : shape) hash = (hash * kOdd) + extent;
  return (hash * kOdd) >> 48U;
}

bool all_fit(std::span<const Array> arrays, at::TensorList tensors) {
  return std::ranges::equal(arrays, tensors, Tensors::fits);
}

}  // namespace

// Flattened, as half of its instructions would otherwise be calls of small functions.
[[gnu::flatten]] WorkPointer WorkCache::take(const Call& call) {
  const auto [outputs, inputs] = call.first;
  const at::Tensor* first = call.first_tensor();
  if (first != nullptr && !Tensors::is_plain(*first)) return {};
  const at::IntArrayRef shape = first != nullptr ? first->sizes() : at::IntArrayRef();
  WorkPointer work = std::move(works_[hash_of(call.signature, shape) % works_.size()]);
  if (!work || work->signature_ != call.signature) return {};
  Operation& operation = *work->operation_;
  const Sides sides = operation.sides();
  if (operation.epoch != work->communicator_->membership().epoch ||
      !all_fit(sides.outputs, outputs) || !all_fit(sides.inputs, inputs)) {
    return {};
  }
  const bool moved = work->tensors().rebind(sides, outputs, inputs);
  if (moved && overlaps(sides.outputs, sides.inputs)) return {};
  operation.renew();
  ++hits_;
  return work;
}

void WorkCache::drop(WorkPointer work) {
  if (work.use_count() > 1) return;
  if (work->is_spent()) return keep(std::move(work));
  std::array<WorkPointer, 2> parts = work->take_parts();
  work.reset();
  for (WorkPointer& part : parts) {
    if (part && part.use_count() == 1 && part->is_spent()) keep(std::move(part));
  }
}

[[gnu::flatten]] void WorkCache::keep(WorkPointer work) {
  const std::shared_ptr<WorkCache> cache = work->cache_.lock();
  if (!cache) return;
  const Sides sides = work->operation_->sides();
  const size_t count = sides.outputs.size() + sides.inputs.size();
  const bool barrier = work->signature_.kind == CallKind::kBarrier;
  if ((count == 0 && !barrier) || count > kMaxTensorsInAWork) return;
  work->tensors().release();  // This comes first, as it may run Python code that uses the cache.
  const std::span<const Array> side = sides.outputs.empty() ? sides.inputs : sides.outputs;
  const std::span<const int64_t> shape = barrier ? std::span<const int64_t>() : side[0].shape;
  cache->works_[hash_of(work->signature_, shape) % cache->works_.size()].swap(work);
}

}  // namespace pgsdk
