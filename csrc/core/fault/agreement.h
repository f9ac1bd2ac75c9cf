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
  Vote(Place place, bool shrink, bool flag, int minimum = 0)
      : Operation(Type::kVote, place), shrink(shrink), flag(flag && !shrink), minimum(minimum) {}

  std::string describe() const override { return shrink ? "shrink()" : "agree()"; }
  Summary summary() const override { return {shrink ? "shrink" : "agree"}; }

  const bool shrink;
  const bool flag;
  const int minimum;
  bool agreed = false;  // the result of an `agree`
};

// Runs a rank's votes, one round of consensus after another. It works on a failed group too. To
// those who agree, a rank that shrinks meanwhile has said no. Not thread-safe.
class Agreement {
 public:
  // Rounds are numbered on from `round`. Ended votes are appended to `ended`.
  Agreement(Place place, uint64_t round, const Links& links, MessageQueue& messages,
            const Heartbeat& heartbeat, Operations& ended);

  void submit(const std::shared_ptr<Vote>& vote);
  // Takes a message of a kind from kVote to kDecided.
  void receive(int peer, const Frame& frame);
  // The link to the peer has broken, and cannot serve a new membership.
  void lose(int peer) { lost_.add(peer); }
  // Gives the decision of the current round, once. The caller then ends the votes that it settles.
  std::optional<Decision> advance(TimePoint now);
  bool has_decided() const { return decision_.has_value(); }
  void settle(const Decision& decision);

  // Ends the call, but the vote stands, as the others may have counted it already.
  void give_up(const Operation& vote, const SharedFailure& failure);
  void give_up_all(const SharedFailure& failure);
  // Why the oldest vote is not settled yet.
  Failure explain_delay(const Operation& vote, Duration waited) const;
  // The oldest vote, if its minimum can no longer be met.
  Vote* hopeless() const;

  // What its waits are multiplied by, as a ballot takes a message from each rank.
  int pace() const { return 1 + (place_.size / 8); }
  bool active() const { return !queue_.empty(); }
  std::vector<Vote*> waiting() const;
  size_t queued() const { return queue_.size(); }
  uint64_t round() const { return round_; }
  const RankSet& members() const { return electorate_.members; }

 private:
  struct Stance {
    bool shrink;
    bool flag;
    int minimum;
    RankSet suspects;
  };
  struct Entry {
    bool shrink;
    bool flag;
    int minimum;
    std::shared_ptr<Vote> call;  // null once given up
  };

  void look_around();
  void cast();
  std::optional<Decision> proposal() const;
  void lead_in_turn(TimePoint now);
  void end(Entry& entry, SharedFailure failure);

  Place place_;
  uint64_t round_;
  const Links& links_;
  MessageQueue& messages_;
  const Heartbeat& heartbeat_;
  Operations& ended_;
  Electorate electorate_;
  RankSet lost_;
  std::deque<Entry> queue_;

  Consensus consensus_;
  std::vector<std::optional<Stance>> stances_;
  std::optional<Decision> decision_;
  TimePoint ready_since_ = kNever;
  int ballots_led_ = 0;
};

}  // namespace pgsdk
