#include "core/collectives/object_exchange.h"

#include <algorithm>

#include "core/p2p/p2p_engine.h"

namespace pgsdk {
namespace {

constexpr int kMaxDirectRanks = 8;
constexpr int kChildren = 4;

int parent_of(int rank) { return (rank - 1) / kChildren; }

}  // namespace

bool ObjectExchange::direct() const { return membership_.size <= kMaxDirectRanks; }

// The peer that the object of `origin` arrives from.
int ObjectExchange::toward(int origin) const {
  if (direct()) return origin;
  for (int rank = origin; rank > membership_.rank; rank = parent_of(rank)) {
    if (parent_of(rank) == membership_.rank) return rank;
  }
  return parent_of(membership_.rank);
}

ObjectExchange::Hop ObjectExchange::submit(P2PEngine& p2p, Operation::Type type, int origin,
                                           int peer) const {
  const auto transfer = std::make_shared<Transfer>(type, membership_, objects_[origin], peer,
                                                   Transfer::hop_tag(origin));
  p2p.add(transfer);
  p2p.begin(*transfer);
  return {transfer, origin};
}

void ObjectExchange::pass_on(P2PEngine& p2p, int origin) {
  const int source = origin == membership_.rank ? origin : toward(origin);
  const auto send_to = [&](int peer) {
    if (peer == source || peer == membership_.rank || peer >= membership_.size) return;
    Hop hop = submit(p2p, Operation::Type::kSend, origin, peer);
    if (!hop.transfer->done()) leaving_.push_back(std::move(hop));
  };
  if (!direct()) {
    send_to(parent_of(membership_.rank));
    for (int child = 1; child <= kChildren; ++child)
      send_to((membership_.rank * kChildren) + child);
  } else if (origin == membership_.rank) {
    for (int peer = 0; peer < membership_.size; ++peer) send_to(peer);
  }
}

void ObjectExchange::start(P2PEngine& p2p) {
  if (objects_[membership_.rank]) pass_on(p2p, membership_.rank);
  for (int origin = 0; origin < membership_.size; ++origin) {
    if (origin == membership_.rank || !objects_[origin]) continue;
    arriving_.push_back(submit(p2p, Operation::Type::kRecv, origin, toward(origin)));
  }
}

bool ObjectExchange::advance(P2PEngine& p2p) {
  const size_t arrived = std::erase_if(arriving_, [&](const Hop& hop) {
    if (hop.transfer->done()) pass_on(p2p, hop.origin);
    return hop.transfer->done();
  });
  std::erase_if(leaving_, [](const Hop& hop) { return hop.transfer->done(); });
  return arrived > 0;
}

std::vector<int> ObjectExchange::awaited() const {
  std::vector<int> peers;
  for (const std::vector<Hop>* legs : {&arriving_, &leaving_}) {
    for (const Hop& hop : *legs) {
      if (!hop.transfer->done()) peers.push_back(hop.transfer->peer);
    }
  }
  std::ranges::sort(peers);
  peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
  return peers;
}

}  // namespace pgsdk
