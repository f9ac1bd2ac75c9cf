#pragma once

#include "core/engine/memory_order.h"
#include "core/fault/agreement.h"
#include "core/fault/failure_detector.h"
#include "core/fault/heartbeat.h"

namespace pgsdk {

// All that an engine keeps for one membership. A shrink replaces it whole, so that nothing of the
// old membership can be left behind. The links are not part of it, as the survivors keep them.
struct Epoch {
  Epoch(Membership members, Topology topology, MessageQueue queue, uint64_t round, Duration silence,
        const Links& links, Operations& ended)
      : membership(members),
        first_round(round),
        peers(members),
        messages(std::move(queue)),
        p2p(members.rank, links, workspace, messages, ended),
        collectives(members.rank, std::move(topology), links, workspace, p2p, ended),
        memory_order(collectives, p2p),
        heartbeat(silence, links, messages),
        detector(members, links, messages, collectives, p2p),
        agreement(members, round, links, messages, heartbeat, ended) {}

  // Pending collectives and transfers. Votes do not count.
  size_t pending() const { return collectives.size() + p2p.pending().size(); }
  bool working() const { return !collectives.empty() || !p2p.pending().empty(); }
  bool only_waits_on_segment() const {
    return collectives.waits_on_segment() && p2p.pending().empty() && messages.empty() &&
           !agreement.active() && !detector.diagnosing();
  }

  const Membership membership;
  // A peer that has decided fewer rounds of agreement is still in the old membership.
  const uint64_t first_round;
  PeerStates peers;
  MessageQueue messages;
  // A rank that was voted out may still read the old outboxes, so those are never written again.
  Workspace workspace;
  P2PEngine p2p;
  CollectiveQueue collectives;
  MemoryOrder memory_order;
  Heartbeat heartbeat;
  FailureDetector detector;
  Agreement agreement;
};

}  // namespace pgsdk
