#include "core/engine/memory_order.h"

namespace pgsdk {
namespace {

// Up to these numbers, comparing each pair costs less than the index does.
constexpr size_t kFewOperations = 4;
constexpr size_t kFewAccesses = 16;

}  // namespace

template <typename Visit>
void MemoryOrder::each_pending(const Visit& visit) const {
  for (const auto& collective : collectives_.pending()) visit(*collective);
  for (const auto& transfer : p2p_.pending()) {
    if (!Transfer::is_hop(transfer->tag)) visit(*transfer);
  }
}

// Operations may outlive the index that their uses refer to.
MemoryOrder::~MemoryOrder() {
  each_pending([](Operation& operation) { operation.use.reset(); });
}

// Destroying a long chain of uses from its end would overflow the stack.
void MemoryOrder::forget_dependencies() noexcept {
  each_pending([](const Operation& operation) {
    if (operation.use) operation.use->earlier.clear();
  });
}

// Compares `accesses_` with the pending operations, if those are few and not yet in the index.
bool MemoryOrder::is_clear_of_few_pending() {
  const size_t pending = collectives_.size() + p2p_.pending().size();
  if (!hazards_.empty() || pending > kFewOperations) return false;
  const size_t own_accesses = accesses_.size();
  each_pending([&](const Operation& operation) { operation.list_accesses(accesses_); });
  if (accesses_.size() > kFewAccesses) return false;
  for (size_t own = 0; own < own_accesses; ++own) {
    for (size_t other = own_accesses; other < accesses_.size(); ++other) {
      if (conflict(accesses_[own], accesses_[other])) return false;
    }
  }
  return true;
}

// From here on, each operation is added as it is submitted, until the index is empty again.
void MemoryOrder::index_pending() {
  if (!hazards_.empty()) return;
  std::vector<std::pair<Operation*, std::shared_ptr<Hazards::Use>>> added;
  each_pending([&](Operation& operation) {
    if (operation.use) return;  // It is a send that has been copied aside.
    accesses_.clear();
    operation.list_accesses(accesses_);
    added.emplace_back(
        &operation,
        hazards_.add(operation, operation.type == Operation::Type::kCollective, accesses_));
  });
  for (auto& [operation, use] : added) operation->use = std::move(use);
}

void MemoryOrder::order_after_pending(Operation& operation) {
  using enum Operation::Type;
  accesses_.clear();
  operation.list_accesses(accesses_);
  if (is_clear_of_few_pending()) return;
  index_pending();
  accesses_.clear();
  operation.list_accesses(accesses_);
  Hazards::Uses earlier = hazards_.conflicts(accesses_, operation.type != kCollective);
  // If two ranks each waited for a recv before they sent, neither would ever send.
  for (const auto& use : earlier) {
    if (use->operation().type == kRecv && operation.type != kRecv) {
      refuse_unwritten(use->operation());
    }
  }
  for (const auto& use : earlier) {
    if (use->operation().type == kSend) p2p_.copy_aside(static_cast<Transfer&>(use->operation()));
  }
  std::shared_ptr<Hazards::Use> use =
      hazards_.add(operation, operation.type == kCollective, accesses_);
  // A recv may yet be withdrawn, and so cannot stand in for the sends that it waits for.
  if (operation.type == kCollective && !earlier.empty()) hazards_.forget_overwritten(accesses_);
  use->earlier = std::move(earlier);
  operation.use = std::move(use);
}

void MemoryOrder::check_readable(const Array& array) {
  accesses_.clear();
  add_accesses({&array, 1}, false, accesses_);
  if (accesses_.empty() || is_clear_of_few_pending()) return;
  index_pending();
  const Access access(array, false);
  const Hazards::Uses writers = hazards_.conflicts({&access, 1}, true);
  if (!writers.empty()) refuse_unwritten(writers.front()->operation());
}

}  // namespace pgsdk
