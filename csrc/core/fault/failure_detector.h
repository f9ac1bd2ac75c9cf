#pragma once

#include "core/collectives/collective_queue.h"
#include "core/fault/diagnosis.h"
#include "core/fault/peer_states.h"
#include "core/p2p/p2p_engine.h"

namespace pgsdk {

// Works out which failure a group should end with, so that all ranks report the root cause and not
// one of its effects. It runs this rank's diagnosis, answers those of its peers, and holds back a
// failure for a moment if a better explanation may still arrive. Not thread-safe.
class FailureDetector {
 public:
  FailureDetector(Membership membership, const Links& links, MessageQueue& messages,
                  const CollectiveQueue& collectives, const P2PEngine& p2p);

  // Asks all peers about the oldest collective. `verdict` then gives the result.
  Diagnosis& diagnose(const PeerStates& peers, TimePoint now);
  bool diagnosing() const { return diagnosis_.has_value(); }
  // Takes a message of the kind kQuery, kReport or kFailure.
  void receive(int peer, const Frame& frame, TimePoint now);
  // Tells peers that asked about this collective, before it was issued, that it now has been.
  void note_issued(uint64_t sequence) {
    if (!queries_.empty()) answer_again(sequence);
  }
  // Part of a link has ended. That is a death, unless a goodbye or a reason arrives soon.
  void suspect(const Failure& death, TimePoint now) { defer(death, kSuspected, now); }
  void note_goodbye(int peer);
  // The peer has closed the group, and will answer no query.
  void note_closed(int peer);

  // Whether `verdict` may come to have a result.
  bool busy() const { return diagnosis_ || deferred_; }
  // The failure that the group must now end with, if there is one.
  std::optional<Failure> verdict(TimePoint now) const;
  // When `verdict` must be asked again, even if nothing arrives.
  TimePoint next_timer(TimePoint now) const;

  // An earlier cause of `failure` if one is known, and otherwise `failure` itself.
  Failure root_cause(const Failure& failure) const;
  // The group has failed, so there is nothing left to find out.
  void stop() noexcept;
  // Sends the group's failure to every peer.
  void announce(const Failure& failure);

 private:
  static constexpr uint64_t kSuspected = UINT64_MAX;

  // A failure that is held back, because the collectives before `sequence` may yet finish.
  struct Deferred {
    Failure failure;
    uint64_t sequence;
    TimePoint due;
  };

  void answer(int peer, uint64_t sequence);
  void answer_again(uint64_t sequence);
  void defer(const Failure& failure, uint64_t sequence, TimePoint now);

  const Membership membership_;
  const Links& links_;
  MessageQueue& messages_;
  const CollectiveQueue& collectives_;
  const P2PEngine& p2p_;
  std::optional<Diagnosis> diagnosis_;
  std::optional<Deferred> deferred_;
  std::map<int, uint64_t> queries_;  // The collective that each peer has asked about.
  bool stopped_ = false;
};

}  // namespace pgsdk
