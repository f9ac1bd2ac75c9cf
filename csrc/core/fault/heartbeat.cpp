#include "core/fault/heartbeat.h"

#include "core/common/text.h"

namespace pgsdk {

void Heartbeat::answer_ping(int peer) {
  // If the lane is full, the messages in it are answer enough.
  if (messages_.clear_for(peer, 0)) messages_.post(peer, head_of(MessageKind::kPong));
}

bool Heartbeat::tick(TimePoint now, bool waiting, bool everyone) {
  if (!waiting || next_round_ == kNever) next_round_ = waiting ? now + interval_ : kNever;
  if (now < next_round_) return false;
  // A rank that was itself frozen gives the others their full time again.
  const bool was_frozen = now - next_round_ > silence_ / 2;
  for (int peer = 0; std::cmp_less(peer, links_.size()); ++peer) {
    if (!links_[peer] || (links_[peer]->dormant() && !everyone)) continue;
    const bool answered = unanswered_since_[peer] == kNever;
    if (answered) messages_.post(peer, head_of(MessageKind::kPing));
    if (answered || was_frozen || links_[peer]->peer_is_late()) unanswered_since_[peer] = now;
  }
  last_round_ = now;
  next_round_ = now + interval_;
  return true;
}

std::optional<Failure> Heartbeat::blame_silent(int rank, const PeerStates& peers) const {
  std::vector<int> ranks;
  for (int peer = 0; std::cmp_less(peer, links_.size()); ++peer) {
    if (!peers[peer].gone && silent(peer)) ranks.push_back(peer);
  }
  if (ranks.empty()) return std::nullopt;
  return Failure(Cause::kDeadline,
                 name_ranks(ranks) + " answered no heartbeat of " + name_rank(rank) + " for " +
                     format_seconds(silence_) +
                     " (the heartbeat timeout). Look for a frozen process or a broken network "
                     "there.",
                 ranks);
}

}  // namespace pgsdk
