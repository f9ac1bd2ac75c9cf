#pragma once

#include "core/collectives/collective_queue.h"
#include "core/p2p/p2p_engine.h"
#include "core/protocol/hazards.h"

namespace pgsdk {

// Sends and recvs run beside collectives and beside each other. This keeps those that use the same
// memory in the order in which they were issued. Not thread-safe.
class MemoryOrder {
 public:
  MemoryOrder(const CollectiveQueue& collectives, P2PEngine& p2p)
      : collectives_(collectives), p2p_(p2p) {}
  MemoryOrder(const MemoryOrder&) = delete;
  MemoryOrder& operator=(const MemoryOrder&) = delete;
  ~MemoryOrder();

  // Makes a new operation wait for the pending ones that it conflicts with. Only a recv may wait
  // for a recv, and any other operation that would have to is refused.
  void admit(Operation& operation) {
    const bool collective = operation.type == Operation::Type::kCollective;
    if (!hazards_.empty() || !p2p_.pending().empty() || (!collective && !collectives_.empty())) {
      order_after_pending(operation);
    }
  }
  // Refuses memory that a pending operation is yet to write.
  void check_readable(const Array& array);
  // Call this before all pending operations are failed.
  void forget_dependencies() noexcept;

 private:
  template <typename Visit>
  void each_pending(const Visit& visit) const;
  void order_after_pending(Operation& operation);
  bool is_clear_of_few_pending();
  void index_pending();

  const CollectiveQueue& collectives_;
  P2PEngine& p2p_;
  Hazards hazards_;
  Accesses accesses_;  // It is kept only to save allocations.
};

}  // namespace pgsdk
