#include "core/fault/agreement.h"

#include <algorithm>

#include "core/common/limits.h"
#include "core/common/text.h"

namespace pgsdk {
namespace {

using namespace std::chrono_literals;

// A rank waits this long for each reachable lower rank to lead a ballot, before it leads one
// itself.
constexpr Duration kLeadDelay = 250ms;
constexpr Duration kBackoff = 10ms;

}  // namespace

Agreement::Agreement(Membership membership, uint64_t round, const Links& links,
                     MessageQueue& messages, const Heartbeat& heartbeat, Operations& ended)
    : membership_(membership),
      round_(round),
      links_(links),
      messages_(messages),
      heartbeat_(heartbeat),
      ended_(ended),
      electorate_{RankSet(membership.size, true), RankSet(membership.size),
                  RankSet(membership.size)},
      lost_(membership.size),
      consensus_(membership, round, messages),
      casts_(membership.size) {}

void Agreement::submit(const std::shared_ptr<Vote>& vote) {
  if (!queue_.empty() && queue_.back().shrink) {
    // A shrink that ran out of time is taken up again.
    if (!vote->shrink || queue_.back().call) refuse("a shrink is under way, and must end first.");
    queue_.pop_back();
  }
  queue_.push_back({vote->shrink, vote->flag, vote->minimum, vote});
}

void Agreement::receive(int peer, const Frame& frame) {
  // A peer sends each decision before it goes on, so its messages are never of a later round.
  if (frame.head.first != round_ || electorate_.dead.has(peer) || !members().has(peer)) return;
  MessageReader reader(peer, frame.body);
  switch (static_cast<MessageKind>(frame.head.kind)) {
    case MessageKind::kVote:
      casts_[peer] = {reader.number(1) == 1, reader.number(1) == 1,
                      static_cast<int>(reader.number(kMaxRanks)), reader.ranks(membership_.size)};
      return;
    case MessageKind::kDecided:
      decision_ = Decision::read(reader, membership_.size);
      return;
    default:
      consensus_.receive(peer, frame, electorate_.dead);
      if (ballots_led_ > 0) ready_since_ = kNever;
  }
}

void Agreement::update_suspects() {
  RankSet suspects = lost_;
  for (const int peer : members().ranks()) {
    if (peer == membership_.rank) continue;
    if (lost_.has(peer) && links_[peer]->peer_is_dead()) electorate_.dead.add(peer);
    if (heartbeat_.silent(peer)) suspects.add(peer);
  }
  electorate_.suspects = suspects | electorate_.dead;
  electorate_.minimum = queue_.front().minimum;
}

// Sends this rank's vote, and sends it again whenever its suspects or its minimum change.
void Agreement::send_vote() {
  std::optional<CastVote>& own = casts_[membership_.rank];
  const Entry& entry = queue_.front();
  if (own && own->suspects == electorate_.suspects && own->minimum == entry.minimum) return;
  own = {entry.shrink, entry.flag, entry.minimum, electorate_.suspects};
  MessageWriter writer;
  writer.number(entry.shrink ? 1 : 0).number(entry.flag ? 1 : 0).number(entry.minimum);
  messages_.post_to_all(head_of(MessageKind::kVote, round_),
                        writer.numbers(electorate_.suspects.ranks()).take());
}

// The decision to propose, once all reachable ranks have voted. It keeps as many of them as can all
// reach each other. There is none if that is too few for one of them.
std::optional<Decision> Agreement::proposal() const {
  Decision value{electorate_.reachable(), true, true};
  std::vector<const CastVote*> casts(membership_.size);
  for (const int rank : value.members.ranks()) {
    const std::optional<CastVote>& cast = casts_[rank];
    if (!cast) return std::nullopt;
    casts[rank] = &*cast;
  }
  while (true) {
    std::vector<int> conflicts(membership_.size);
    for (const int rank : value.members.ranks()) {
      for (const int suspect : casts[rank]->suspects.ranks()) {
        if (!value.members.has(suspect)) continue;
        ++conflicts[rank];
        ++conflicts[suspect];
      }
    }
    const auto worst = std::max_element(conflicts.rbegin(), conflicts.rend());
    if (*worst == 0) break;
    value.members.remove(static_cast<int>(conflicts.rend() - worst) - 1);
  }
  const int count = value.members.count();
  const bool safe = electorate_.is_safe(value.members, electorate_.dead);
  for (const int rank : value.members.ranks()) {
    const CastVote& cast = *casts[rank];
    if (cast.minimum > 0 ? count < cast.minimum : !safe) return std::nullopt;
    value.flag &= cast.flag;
    value.regroup &= cast.shrink;
  }
  return value;
}

void Agreement::lead_in_turn(TimePoint now) {
  std::optional<Decision> value = proposal();
  if (!value) {
    ready_since_ = kNever;
    return;
  }
  ready_since_ = std::min(ready_since_, now);
  const std::vector<int> reachable = electorate_.reachable().ranks();
  const auto lower = std::ranges::find(reachable, membership_.rank) - reachable.begin();
  // Competing leaders wait for different and growing times, so that one of them succeeds.
  const Duration backoff = kBackoff * ballots_led_ * ballots_led_ * (1 + (membership_.rank % 8));
  if (now - ready_since_ < (kLeadDelay * lower * pace()) + backoff) return;
  ++ballots_led_;
  ready_since_ = kNever;
  consensus_.lead(std::move(*value), electorate_);
}

std::optional<Decision> Agreement::advance(TimePoint now) {
  if (!decision_ && active()) {
    update_suspects();
    send_vote();
    if (!consensus_.leading()) lead_in_turn(now);
    decision_ = consensus_.advance(electorate_);
  }
  std::optional<Decision> decision = std::exchange(decision_, std::nullopt);
  if (!decision) return std::nullopt;
  MessageWriter writer;
  decision->write(writer);
  messages_.post_to_all(head_of(MessageKind::kDecided, round_), writer.take());
  electorate_.members = decision->members;
  consensus_ = Consensus(membership_, ++round_, messages_);
  std::ranges::fill(casts_, std::nullopt);
  ready_since_ = kNever;
  ballots_led_ = 0;
  return decision;
}

void Agreement::settle(const Decision& decision) {
  if (!decision.members.has(membership_.rank)) return queue_.clear();
  if (queue_.empty() || (queue_.front().shrink && !decision.regroup)) return;
  if (queue_.front().call) queue_.front().call->agreed = decision.flag;
  end(queue_.front(), nullptr);
  queue_.pop_front();
}

void Agreement::end(Entry& entry, SharedFailure failure) {
  if (!entry.call) return;
  entry.call->end(std::move(failure));
  ended_.push_back(std::move(entry.call));
  entry.call.reset();
}

void Agreement::give_up(const Operation& vote, const SharedFailure& failure) {
  for (Entry& entry : queue_) {
    if (entry.call.get() == &vote) end(entry, failure);
  }
}

void Agreement::give_up_all(const SharedFailure& failure) {
  for (Entry& entry : queue_) end(entry, failure);
}

std::vector<Vote*> Agreement::waiting() const {
  std::vector<Vote*> votes;
  for (const Entry& entry : queue_) {
    if (entry.call) votes.push_back(entry.call.get());
  }
  return votes;
}

Vote* Agreement::unattainable() const {
  if (!active() || (members() - lost_ - electorate_.dead).count() >= queue_.front().minimum) {
    return nullptr;
  }
  return queue_.front().call.get();
}

Failure Agreement::explain_delay(const Operation& vote, Duration waited) const {
  const std::vector<int> out_of_reach = (members() - electorate_.reachable()).ranks();
  if (&vote == unattainable()) {
    return {Cause::kPeer,
            "cannot shrink to min_size=" + std::to_string(electorate_.minimum) + " or more, with " +
                name_ranks(out_of_reach) + " gone.",
            out_of_reach};
  }
  const std::string start = vote.describe() + " did not finish " + within_timeout(waited);
  std::vector<int> late;
  for (const int rank : electorate_.reachable().ranks()) {
    if (!casts_[rank]) late.push_back(rank);
  }
  if (late.empty() && proposal()) {
    return {Cause::kDeadline, start +
                                  ": all had called it, but were too slow to settle it. Call it "
                                  "again, or raise the timeout."};
  }
  if (!late.empty() || out_of_reach.empty()) {
    return {Cause::kDeadline,
            start + ": " + (late.empty() ? "some rank" : name_ranks(late)) +
                " had not called it. Check that every survivor does, or raise the timeout.",
            late};
  }
  return {Cause::kDeadline,
          start + ": too few ranks are left without " + name_ranks(out_of_reach) +
              ". Going on needs a majority, unless all others are known to be dead. "
              "If they are, pass min_size to shrink.",
          out_of_reach};
}

}  // namespace pgsdk
