#include "core/fault/peer_states.h"

#include "core/common/text.h"

namespace pgsdk {

LeavingPeers PeerStates::leaving() const {
  LeavingPeers peers;
  for (int peer = 0; any_leaving() && std::cmp_less(peer, states_.size()); ++peer) {
    if (const auto& issued = states_[peer].last_issued) peers.emplace_back(peer, *issued);
  }
  return peers;
}

void PeerStates::blame_leaving_peers(const Operation& collective, uint64_t sequence) const {
  std::vector<int> ranks;
  for (const auto& [peer, issued] : leaving()) {
    if (issued <= sequence) ranks.push_back(peer);
  }
  throw Failure(Cause::kPeer,
                "operation " + std::to_string(sequence) + ": " + name_ranks(ranks) +
                    " closed the group without calling " + collective.describe() + ".",
                ranks);
}

}  // namespace pgsdk
