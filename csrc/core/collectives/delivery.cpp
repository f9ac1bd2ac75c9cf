#include "core/collectives/delivery.h"

#include <algorithm>

#include "core/p2p/p2p_engine.h"

namespace pgsdk {
namespace {

constexpr int kMaxDirectRanks = 8;
constexpr int kChildren = 4;

int parent_of(int rank) { return (rank - 1) / kChildren; }

}  // namespace

bool Delivery::direct() const { return place_.size <= kMaxDirectRanks; }

// The peer that the origin's serialized object comes from.
int Delivery::toward(int origin) const {
  if (direct()) return origin;
  for (int rank = origin; rank > place_.rank; rank = parent_of(rank)) {
    if (parent_of(rank) == place_.rank) return rank;
  }
  return parent_of(place_.rank);
}

Delivery::Leg Delivery::submit(P2PEngine& p2p, Operation::Type type, int origin, int peer) const {
  const auto transfer =
      std::make_shared<Transfer>(type, place_, objects_[origin], peer, Transfer::leg_tag(origin));
  p2p.add(transfer);
  p2p.begin(*transfer);
  return {transfer, origin};
}

void Delivery::pass_on(P2PEngine& p2p, int origin) {
  const int source = origin == place_.rank ? origin : toward(origin);
  const auto send_to = [&](int peer) {
    if (peer == source || peer == place_.rank || peer >= place_.size) return;
    Leg leg = submit(p2p, Operation::Type::kSend, origin, peer);
    if (!leg.transfer->done()) leaving_.push_back(std::move(leg));
  };
  if (!direct()) {
    send_to(parent_of(place_.rank));
    for (int child = 1; child <= kChildren; ++child) send_to((place_.rank * kChildren) + child);
  } else if (origin == place_.rank) {
    for (int peer = 0; peer < place_.size; ++peer) send_to(peer);
  }
}

void Delivery::start(P2PEngine& p2p) {
  if (objects_[place_.rank]) pass_on(p2p, place_.rank);
  for (int origin = 0; origin < place_.size; ++origin) {
    if (origin == place_.rank || !objects_[origin]) continue;
    arriving_.push_back(submit(p2p, Operation::Type::kRecv, origin, toward(origin)));
  }
}

bool Delivery::advance(P2PEngine& p2p) {
  const size_t arrived = std::erase_if(arriving_, [&](const Leg& leg) {
    if (leg.transfer->done()) pass_on(p2p, leg.origin);
    return leg.transfer->done();
  });
  std::erase_if(leaving_, [](const Leg& leg) { return leg.transfer->done(); });
  return arrived > 0;
}

std::vector<int> Delivery::awaited() const {
  std::vector<int> peers;
  for (const std::vector<Leg>* legs : {&arriving_, &leaving_}) {
    for (const Leg& leg : *legs) {
      if (!leg.transfer->done()) peers.push_back(leg.transfer->peer);
    }
  }
  std::ranges::sort(peers);
  peers.erase(std::ranges::unique(peers).begin(), peers.end());
  return peers;
}

}  // namespace pgsdk
