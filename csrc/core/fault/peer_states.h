#pragma once

#include <optional>
#include <vector>

#include "core/protocol/operation.h"

namespace pgsdk {

// The peers that are closing the group, each with the number of collectives that it has issued.
using LeavingPeers = std::vector<std::pair<int, uint64_t>>;

// How far each peer has got in closing the group, or in dying. Not thread-safe.
class PeerStates {
 public:
  struct State {
    std::optional<uint64_t> last_issued;  // Set once the peer is leaving.
    bool said_goodbye = false;            // If so, the end of its link is not a death.
    bool gone = false;                    // No more of its messages are read.
    uint64_t rounds_decided = 0;          // The rounds of agreement that it has finished.
  };

  explicit PeerStates(Membership membership) : states_(membership.size) {
    states_[membership.rank].gone = true;
  }

  State& operator[](int peer) { return states_[peer]; }
  const State& operator[](int peer) const { return states_[peer]; }

  void note_leaving(int peer, uint64_t issued) {
    states_[peer].last_issued = issued;
    fewest_issued_ = std::min(fewest_issued_, issued);
  }
  // This overlooks peers that left before a link to them opened, as their counts are unknown.
  bool any_leaving() const { return fewest_issued_ != UINT64_MAX; }
  LeavingPeers leaving() const;
  // Throws if a peer has closed the group without issuing the collective with this number.
  void check_issued_by_all(const Operation& collective, uint64_t sequence) const {
    if (sequence >= fewest_issued_) blame_leaving_peers(collective, sequence);
  }

 private:
  [[noreturn]] void blame_leaving_peers(const Operation& collective, uint64_t sequence) const;

  std::vector<State> states_;
  uint64_t fewest_issued_ = UINT64_MAX;
};

}  // namespace pgsdk
