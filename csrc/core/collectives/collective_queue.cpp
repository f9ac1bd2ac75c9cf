#include "core/collectives/collective_queue.h"

#include <utility>

namespace pgsdk {

void CollectiveQueue::start_oldest() {
  rounds_done_ = pending_.front()->silent;
  objects_started_ = false;
  if (!rounds_done_) schedule_.start(*pending_.front());
}

Progress CollectiveQueue::step() {
  using enum Progress;
  Collective& collective = *pending_.front();
  if (collective.held || !collective.is_free_to_start()) return kBlocked;
  if (collective.save_some() || collective.prepare_some()) return kMoved;
  ObjectExchange* const objects = collective.objects.get();
  if (objects != nullptr && !std::exchange(objects_started_, true)) objects->start(p2p_);
  if (!rounds_done_) {
    if (const Progress progress = schedule_.step(); progress != kDone) return progress;
    rounds_done_ = true;
  }
  if (objects != nullptr) {
    const bool moved = objects->advance(p2p_);
    if (!objects->finished()) return moved ? kMoved : kBlocked;
  }
  if (collective.after && collective.after->advance()) return kMoved;
  collective.conclude(nullptr);
  ended_.push_back(std::move(pending_.front()));
  pending_.pop_front();
  ++completed_;
  --size_;
  return kDone;
}

void CollectiveQueue::fail_all(const SharedFailure& failure) noexcept {
  for (Pointer& collective : pending_) {
    collective->conclude(failure);
    ended_.push_back(std::move(collective));
  }
  pending_.clear();
  size_ = 0;
}

const Collective* CollectiveQueue::find(uint64_t sequence) const {
  const bool is_pending = sequence >= completed_ && sequence - completed_ < size_;
  return is_pending ? pending_[sequence - completed_].get() : nullptr;
}

std::vector<int> CollectiveQueue::awaited() const {
  if (pending_.empty()) return {};
  const ObjectExchange* objects = pending_.front()->objects.get();
  return objects != nullptr && rounds_done_ ? objects->awaited() : schedule_.awaited();
}

}  // namespace pgsdk
