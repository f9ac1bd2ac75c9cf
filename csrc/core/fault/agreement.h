#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "core/fault/consensus.h"
#include "core/fault/heartbeat.h"

namespace pgsdk {

// A call of `agree` or of `shrink`.
class Vote final : public Operation {
 public:
  Vote(Membership membership, bool shrink, bool flag, int minimum = 0)
      : Operation(Type::kVote, membership),
        shrink(shrink),
        flag(flag && !shrink),
        minimum(minimum) {}

  std::string describe() const override { return shrink ? "shrink()" : "agree()"; }
  Summary summary() const override { return {shrink ? "shrink" : "agree"}; }

  const bool shrink;
  const bool flag;
  const int minimum;
  bool agreed = false;  // The result of an `agree`.
};

// Runs a rank's votes, as one round of consensus after another. It also works on a failed group. If
// one rank calls `shrink` while the others call `agree`, its flag counts as false. Not thread-safe.
class Agreement {
 public:
  // Rounds are numbered on from `round`. Ended votes are appended to `ended`.
  Agreement(Membership membership, uint64_t round, const Links& links, MessageQueue& messages,
            const Heartbeat& heartbeat, Operations& ended);

  void submit(const std::shared_ptr<Vote>& vote);
  // Takes a message of a kind from kVote to kDecided.
  void receive(int peer, const Frame& frame);
  // Notes that the link to the peer has broken, so that the peer cannot be in a new membership.
  void lose(int peer) { lost_.add(peer); }
  // Returns the decision of the current round, once. The caller then passes it to `settle`.
  std::optional<Decision> advance(TimePoint now);
  bool has_decided() const { return decision_.has_value(); }
  void settle(const Decision& decision);

  // Ends the call with a failure. The vote still counts, as the others may have seen it already.
  void give_up(const Operation& vote, const SharedFailure& failure);
  void give_up_all(const SharedFailure& failure);
  // The failure that says why the oldest vote has not been decided yet.
  Failure explain_delay(const Operation& vote, Duration waited) const;
  // The oldest vote, if its minimum can no longer be met.
  Vote* unattainable() const;

  // The factor that its timers are multiplied by, because a ballot takes a message from each rank.
  int pace() const { return 1 + (membership_.size / 8); }
  bool active() const { return !queue_.empty(); }
  std::vector<Vote*> waiting() const;
  size_t queued() const { return queue_.size(); }
  uint64_t round() const { return round_; }
  const RankSet& members() const { return electorate_.members; }

 private:
  struct CastVote {
    bool shrink;
    bool flag;
    int minimum;
    RankSet suspects;
  };
  struct Entry {
    bool shrink;
    bool flag;
    int minimum;
    std::shared_ptr<Vote> call;  // Null once given up.
  };

  void update_suspects();
  void send_vote();
  std::optional<Decision> proposal() const;
  void lead_in_turn(TimePoint now);
  void end(Entry& entry, SharedFailure failure);

  Membership membership_;
  uint64_t round_;
  const Links& links_;
  MessageQueue& messages_;
  const Heartbeat& heartbeat_;
  Operations& ended_;
  Electorate electorate_;
  RankSet lost_;
  std::deque<Entry> queue_;

  Consensus consensus_;
  std::vector<std::optional<CastVote>> casts_;
  std::optional<Decision> decision_;
  TimePoint ready_since_ = kNever;
  int ballots_led_ = 0;
};

}  // namespace pgsdk
