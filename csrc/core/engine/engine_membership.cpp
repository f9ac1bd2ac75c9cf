// The part of the engine that acts on heartbeats and on votes.
#include "core/common/text.h"
#include "core/engine/engine.h"

namespace pgsdk {

void Engine::submit_vote(const std::shared_ptr<Vote>& vote, TimePoint now) {
  parts_->agreement.submit(vote);
  // Peers that still wait in other operations must wake up to vote.
  guarded([&] {
    if (!vote->shrink) return false;
    throw Failure(Cause::kAborted, name_rank(place_.rank) + " called shrink().", {place_.rank});
  });
  advance(now);
}

void Engine::check_heartbeats(TimePoint now) {
  Heartbeat& heartbeat = parts_->heartbeat;
  // Ranks that have left pass no failure on, so a rank that still waits asks the others itself.
  const bool cut_off = fewest_issued_by_leavers_ != UINT64_MAX;
  if (!heartbeat.tick(now, !idle(), cut_off, links_, parts_->messages)) return;
  if (!liveness_.fails_operations || !working()) return;
  std::vector<int> silent;
  for (int peer = 0; peer < place_.size; ++peer) {
    if (!peers_[peer].gone && heartbeat.silent(peer)) silent.push_back(peer);
  }
  if (silent.empty()) return;
  fail({Cause::kDeadline,
        name_ranks(silent) + " answered no heartbeat of " + name_rank(place_.rank) + " for " +
            format_seconds(liveness_.silence) +
            " (the heartbeat timeout). Look for a frozen process or a broken network there.",
        silent});
}

bool Engine::advance_agreement(TimePoint now) {
  Agreement& agreement = parts_->agreement;
  const std::optional<Decision> decision = agreement.advance(now);
  if (!decision) {
    if (Vote* vote = agreement.hopeless()) end_overdue(*vote, Duration(), now);
    return false;
  }
  const std::vector<int> absent = (RankSet(place_.size, true) - decision->members).ranks();
  if (!decision->members.has(place_.rank)) {
    const Failure failure(Cause::kPeer,
                          name_rank(place_.rank) +
                              " was voted out: the others could not reach it, and went on without "
                              "it. Close the group, or reconfigure it.",
                          {place_.rank});
    voted_out_ = std::make_shared<const Failure>(named(failure));
    agreement.give_up_all(voted_out_);
    fail(failure);
  } else if (!absent.empty()) {
    fail({Cause::kPeer,
          name_ranks(absent) + " died, left or fell silent, and took no part in agree().", absent});
  }
  agreement.settle(*decision);
  if (decision->regroup && !voted_out_ && !working()) regroup(decision->members);
  return true;
}

void Engine::regroup(const RankSet& members) {
  parts_->agreement.give_up_all(failure_);
  const Place old_place = place_;
  Links old_links(links_.size());
  try {
    keep_only(members);
  } catch (const std::bad_alloc&) {
    // The links are shared out by now, so this rank ends them all, and the others see it leave.
    place_ = old_place;
    links_ = std::move(old_links);
    outcasts_.clear();
    for (Peer& peer : peers_) peer.gone = true;
    failure_ = voted_out_ = out_of_memory_;
    return;
  }
  issued_ = completed_ = 0;
  fewest_issued_by_leavers_ = UINT64_MAX;
  diagnosis_.reset();
  queried_ = false;
  looming_.reset();
  failure_.reset();
}

void Engine::keep_only(const RankSet& members) {
  survivors_ = members.ranks();
  const auto rank = std::ranges::find(survivors_, place_.rank) - survivors_.begin();
  place_ = {static_cast<int>(rank), members.count(), place_.epoch + 1};

  Links kept;
  std::vector<Peer> peers;
  for (const int old_rank : survivors_) {
    if (links_[old_rank]) links_[old_rank]->renumber(static_cast<int>(kept.size()));
    kept.push_back(std::move(links_[old_rank]));
    peers.emplace_back().rounds_decided = peers_[old_rank].rounds_decided;
  }
  peers[rank].gone = true;
  outcasts_.emplace_back(std::exchange(links_, std::move(kept)), parts_->messages).tend();
  auto parts = std::make_unique<Parts>(*this, parts_->schedule.topology().among(survivors_),
                                       MessageQueue(links_, parts_->messages, survivors_),
                                       parts_->agreement.round());
  sweeper_.regroup(survivors_, place_.rank);
  parts_ = std::move(parts);
  peers_ = std::move(peers);
}

}  // namespace pgsdk
