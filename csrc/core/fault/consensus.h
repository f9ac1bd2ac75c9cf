// One round of agreement among ranks that may die, freeze or be cut off: Paxos, with one change.
//
// A quorum is a majority, or else all ranks that are not known to be dead. The second kind need
// not meet an earlier majority that has died since, whose last messages may still be under way. So
// each ballot names the dead, and whoever answers it ignores them from then on.
#pragma once

#include <optional>
#include <string>

#include "core/common/rank_set.h"
#include "core/protocol/message_queue.h"
#include "core/protocol/operation.h"

namespace pgsdk {

struct Decision {
  RankSet members;       // those who took part; the others are out for good
  bool flag = false;     // the AND of their flags
  bool regroup = false;  // they all asked to shrink

  void write(MessageWriter& writer) const;
  static Decision read(MessageReader& reader, int size);
};

// Who counts, as one rank sees it.
struct Electorate {
  RankSet members;
  RankSet dead;
  RankSet suspects;  // the dead, the silent and the cut-off
  int minimum = 0;   // if set, this many are a quorum too, at the risk of two groups going on

  RankSet reachable() const { return members - suspects; }
  bool is_safe(const RankSet& ranks, const RankSet& known_dead) const;
  bool is_quorum(const RankSet& ranks, const RankSet& known_dead) const;
};

class Consensus {
 public:
  Consensus(Place place, uint64_t round, MessageQueue& messages)
      : place_(place), round_(round), messages_(&messages) {}

  // Opens a ballot for `value`, or for whatever may have been chosen before.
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

  Place place_;
  uint64_t round_;
  MessageQueue* messages_;
  uint64_t promised_ = 0;
  uint64_t accepted_in_ = 0;
  Decision accepted_;
  std::optional<Ballot> ballot_;
};

}  // namespace pgsdk
