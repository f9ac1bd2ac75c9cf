// One round of consensus among ranks that may die, freeze or be cut off. It is Paxos, with one
// change.
//
// A quorum is a majority, or else all ranks that are not known to be dead. A quorum of the second
// kind may share no rank with an earlier majority that has since died, whose last messages may
// still be under way. So each ballot names the dead, and a rank that answers it ignores them from
// then on.
#pragma once

#include <optional>
#include <string>

#include "core/common/rank_set.h"
#include "core/protocol/message_queue.h"
#include "core/protocol/operation.h"

namespace pgsdk {

struct Decision {
  RankSet members;       // The ranks that took part. The others are out for good.
  bool flag = false;     // The AND of their flags.
  bool regroup = false;  // Whether all of them asked to shrink.

  void write(MessageWriter& writer) const;
  static Decision read(MessageReader& reader, int size);
};

// The ranks that may vote, as one rank sees them.
struct Electorate {
  RankSet members;
  RankSet dead;
  RankSet suspects;  // The ranks that are dead, silent or cut off.
  int minimum = 0;   // If set, this many ranks are a quorum too, at the risk of a split group.

  RankSet reachable() const { return members - suspects; }
  bool is_safe(const RankSet& ranks, const RankSet& known_dead) const;
  bool is_quorum(const RankSet& ranks, const RankSet& known_dead) const;
};

class Consensus {
 public:
  Consensus(Membership membership, uint64_t round, MessageQueue& messages)
      : membership_(membership), round_(round), messages_(&messages) {}

  // Starts a ballot for `value`, or for a value that an earlier ballot may have chosen.
  void lead(Decision value, const Electorate& electorate);
  bool leading() const { return ballot_.has_value(); }
  // Takes a message of a kind from kPrepare to kRefuse, and adds to `dead` those that it names.
  void receive(int peer, const Frame& frame, RankSet& dead);
  // Moves this rank's ballot on. Gives the decision once a quorum has accepted it.
  std::optional<Decision> advance(const Electorate& electorate);

 private:
  struct Ballot {
    uint64_t number;
    RankSet dead;
    RankSet answered;
    Decision value;
    uint64_t value_accepted_in;
    bool proposed;
  };

  void ask(MessageKind kind, const Electorate& electorate);
  void post(int peer, MessageKind kind, uint64_t ballot, std::string body = {});

  Membership membership_;
  uint64_t round_;
  MessageQueue* messages_;
  uint64_t promised_ = 0;
  uint64_t accepted_in_ = 0;
  Decision accepted_;
  std::optional<Ballot> ballot_;
};

}  // namespace pgsdk
