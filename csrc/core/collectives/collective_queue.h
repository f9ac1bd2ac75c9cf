#pragma once

#include <deque>

#include "core/collectives/schedule.h"

namespace pgsdk {

// The pending collectives of one membership. They run one after another, in the order in which they
// were issued, which also numbers them. Not thread-safe.
class CollectiveQueue {
 public:
  using Pointer = std::shared_ptr<Collective>;

  // Collectives that have ended are appended to `ended`.
  CollectiveQueue(int rank, Topology topology, const Links& links, Workspace& workspace,
                  P2PEngine& p2p, Operations& ended)
      : schedule_(rank, std::move(topology), links, workspace), p2p_(p2p), ended_(ended) {}

  void push(Pointer&& collective) {
    Collective& added = *collective;
    pending_.push_back(std::move(collective));
    added.sequence = issued_++;
    ++size_;
  }
  // Call this once for each collective, when it has become the oldest.
  void start_oldest();
  // Moves the oldest collective on by about a chunk. kDone means that it has ended and is gone.
  Progress step();
  void fail_all(const SharedFailure& failure) noexcept;

  const std::deque<Pointer>& pending() const { return pending_; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  uint64_t issued() const { return issued_; }
  uint64_t completed() const { return completed_; }
  // Null unless the collective with this sequence number is pending.
  const Collective* find(uint64_t sequence) const;
  // The peers that the oldest collective waits for.
  std::vector<int> awaited() const;
  // The segment that it waits on, if any.
  HostSegment* segment() const { return empty() ? nullptr : schedule_.segment(); }
  bool waits_on_segment() const { return !empty() && schedule_.waits_on_segment(); }
  const Topology& topology() const { return schedule_.topology(); }

 private:
  Schedule schedule_;
  P2PEngine& p2p_;
  Operations& ended_;
  std::deque<Pointer> pending_;
  size_t size_ = 0;  // A deque is slow to work out its size.
  uint64_t issued_ = 0;
  uint64_t completed_ = 0;
  // These two are about the oldest collective.
  bool rounds_done_ = false;
  bool objects_started_ = false;
};

}  // namespace pgsdk
