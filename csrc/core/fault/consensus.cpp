#include "core/fault/consensus.h"

#include "core/common/limits.h"

namespace pgsdk {

void Decision::write(MessageWriter& writer) const {
  writer.numbers(members.ranks()).number(flag ? 1 : 0).number(regroup ? 1 : 0);
}

Decision Decision::read(MessageReader& reader, int size) {
  return {reader.ranks(size), reader.number(1) == 1, reader.number(1) == 1};
}

bool Electorate::is_safe(const RankSet& ranks, const RankSet& known_dead) const {
  return 2 * ranks.count() > members.count() || (members - ranks - known_dead).empty();
}

bool Electorate::is_quorum(const RankSet& ranks, const RankSet& known_dead) const {
  return is_safe(ranks, known_dead) || (minimum > 0 && ranks.count() >= minimum);
}

void Consensus::lead(Decision value, const Electorate& electorate) {
  // No ballot can come before the lowest rank's first one, so that one skips the prepare phase.
  const bool first = promised_ == 0 && electorate.members.ranks().front() == membership_.rank;
  promised_ = first ? 1 : round_down(promised_, kMaxRanks) + kMaxRanks + membership_.rank;
  ballot_ = {.number = promised_,
             .dead = electorate.dead,
             .answered = {},
             .value = accepted_in_ > 0 ? accepted_ : std::move(value),
             .value_accepted_in = accepted_in_,
             .proposed = false};
  ask(first ? MessageKind::kPropose : MessageKind::kPrepare, electorate);
}

void Consensus::ask(MessageKind kind, const Electorate& electorate) {
  if (!ballot_) return;
  Ballot& ballot = *ballot_;
  MessageWriter writer;
  writer.numbers(ballot.dead.ranks());
  if (kind == MessageKind::kPropose) {
    ballot.proposed = true;
    ballot.value.write(writer);
    accepted_ = ballot.value;
    accepted_in_ = ballot.number;
  }
  ballot.answered = RankSet(membership_.size);
  ballot.answered.add(membership_.rank);
  const std::string body = writer.take();
  for (const int peer : (electorate.members - ballot.answered).ranks()) {
    post(peer, kind, ballot.number, body);
  }
}

void Consensus::receive(int peer, const Frame& frame, RankSet& dead) {
  const auto kind = static_cast<MessageKind>(frame.head.kind);
  const uint64_t number = frame.head.second;
  MessageReader reader(peer, frame.body);
  if (number > promised_) {
    promised_ = number;
    ballot_.reset();
  }
  if (kind == MessageKind::kPrepare || kind == MessageKind::kPropose) {
    if (number < promised_) return post(peer, MessageKind::kRefuse, promised_);
    dead = dead | reader.ranks(membership_.size);
    dead.remove(membership_.rank);
    if (kind == MessageKind::kPropose) {
      accepted_ = Decision::read(reader, membership_.size);
      accepted_in_ = number;
      return post(peer, MessageKind::kAccepted, number);
    }
    MessageWriter writer;
    accepted_.write(writer.number(accepted_in_));
    return post(peer, MessageKind::kPromise, number, writer.take());
  }
  if (!ballot_ || number != ballot_->number) return;
  if (kind != (ballot_->proposed ? MessageKind::kAccepted : MessageKind::kPromise)) return;
  ballot_->answered.add(peer);
  if (kind == MessageKind::kAccepted) return;
  if (const uint64_t accepted_in = reader.number(); accepted_in > ballot_->value_accepted_in) {
    ballot_->value = Decision::read(reader, membership_.size);
    ballot_->value_accepted_in = accepted_in;
  }
}

std::optional<Decision> Consensus::advance(const Electorate& electorate) {
  // It waits for all reachable ranks, so that a low minimum cannot split them into two groups.
  while (ballot_ && (electorate.reachable() - ballot_->answered).empty()) {
    if (!electorate.is_quorum(ballot_->answered, ballot_->dead)) {
      // A new ballot can name the newly dead.
      if (electorate.dead != ballot_->dead) ballot_.reset();
      break;
    }
    if (ballot_->proposed) return ballot_->value;
    ask(MessageKind::kPropose, electorate);
  }
  return std::nullopt;
}

void Consensus::post(int peer, MessageKind kind, uint64_t ballot, std::string body) {
  Head head = head_of(kind, round_);
  head.second = ballot;
  messages_->post(peer, head, std::move(body));
}

}  // namespace pgsdk
