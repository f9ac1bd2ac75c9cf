#include "core/engine/engine.h"

#include <algorithm>

#include "core/common/resources.h"
#include "core/common/text.h"

namespace pgsdk {
namespace {

// How often a vote under way looks at its timers, and at the probes of lost peers.
constexpr Duration kAgreementInterval = std::chrono::milliseconds(10);
// This bounds how long one call holds the engine.
constexpr int kMessagesPerPass = 8;

}  // namespace

Failure own_fault(int rank, const std::exception& error) {
  const bool memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  return {Cause::kPeer,
          name_rank(rank) + (memory ? " ran out of memory: " : " could not go on: ") +
              describe_exception(error) + ".",
          {rank}};
}

Engine::Engine(Roster roster, int rank, Links links, Liveness liveness,
               const std::optional<Topology>& topology)
    : roster_(std::move(roster)),
      liveness_(liveness),
      links_(std::move(links)),
      drainer_(links_.size()),
      out_of_memory_(std::make_shared<const Failure>(named(own_fault(rank, std::bad_alloc())))) {
  const Membership first{rank, static_cast<int>(links_.size())};
  epoch_ = std::make_unique<Epoch>(first, topology ? *topology : Topology(first.size, {}),
                                   MessageQueue(links_), 0, liveness.silence, links_, ended_);
}

// ---- The error path

// Runs `action` and flushes the links. Whatever goes wrong in either fails the group.
template <typename Action>
bool Engine::guarded(const Action& action) {
  bool moved = true;
  try {
    moved = action();
  } catch (const std::exception&) {
    fail_on_exception();
  }
  try {
    moved |= epoch_->messages.flush();
    for (const auto& link : links_) moved |= link && link->flush();
  } catch (const std::exception&) {
    fail_on_exception();
    moved = true;
  }
  return moved;
}

void Engine::fail_on_exception() noexcept {
  try {
    try {
      throw;
    } catch (const Failure& failure) {
      fail(failure);
    } catch (const ProtocolError& error) {
      epoch_->peers[error.peer()].gone = true;
      epoch_->agreement.lose(error.peer());
      fail({Cause::kPeer,
            name_rank(error.peer()) + " broke the protocol: it sent " + error.what() + ".",
            {error.peer()}});
    } catch (const std::exception& error) {
      fail(own_fault(membership().rank, error));
    }
  } catch (const std::exception&) {
    if (!failure_) end_pending(out_of_memory_);
  }
}

void Engine::abort(std::string_view how) {
  guarded([&]() -> bool {
    const int rank = membership().rank;
    const Failure failure(Cause::kAborted, name_rank(rank) + " " + std::string(how) + ".", {rank});
    epoch_->agreement.give_up_all(std::make_shared<const Failure>(named(failure)));
    throw Failure(failure);
  });
}

void Engine::report(const Failure& failure) {
  guarded([&]() -> bool { throw Failure(failure); });
}

Failure Engine::named(const Failure& failure) const {
  const std::string message = failure.what();
  const char* separator = message.starts_with("operation ") ? "\", " : "\": ";
  return {failure.cause(),
          "group \"" + roster_.group + separator + message + roster_.legend(failure.ranks()),
          failure.ranks()};
}

void Engine::fail(const Failure& failure) {
  if (failure_) return;
  const Failure cause = epoch_->detector.root_cause(failure);
  end_pending(std::make_shared<const Failure>(named(cause)));
  // A failure that came from a peer is passed on too, as that peer may not reach everyone.
  epoch_->detector.announce(cause);
}

void Engine::end_pending(SharedFailure failure) noexcept {
  failure_ = std::move(failure);
  epoch_->detector.stop();
  must_announce_leaving_ = false;
  for (const auto& link : links_) {
    if (link && link->transport() != nullptr) link->transport()->revoke();
  }
  epoch_->memory_order.forget_dependencies();
  epoch_->collectives.fail_all(failure_);
  epoch_->p2p.fail_all(failure_);
}

// ---- Collectives and transfers

void Engine::submit(const std::shared_ptr<Operation>& operation, TimePoint now) {
  using enum Operation::Type;
  // A small send ends at once, and so would not otherwise learn of a failure that has arrived.
  if (operation->type == kSend) guarded([&] { return read_messages(now); });
  // A shrink fails the group, and should not hide a better reason that is on its way.
  const bool vote = operation->type == kVote;
  if (vote && static_cast<const Vote&>(*operation).shrink) check_peers(now);
  Epoch& epoch = *epoch_;
  if (operation->epoch != epoch.membership.epoch) {
    throw named({Cause::kAborted, "the group has shrunk. It is ready once shrink() has returned."});
  }
  if (const SharedFailure& obstacle = vote || voted_out_ ? voted_out_ : failure_) {
    throw Failure(*obstacle);
  }
  const size_t pending = epoch.pending();
  if (pending >= kMaxPendingOperations) refuse_more_operations();
  // Ending an operation must need no memory, so its entry in the list is reserved now.
  const size_t entries = ended_.size() + pending + epoch.agreement.queued() + 1;
  if (entries > ended_.capacity()) ended_.reserve(2 * entries);
  if (vote) return submit_vote(std::static_pointer_cast<Vote>(operation), now);

  epoch.memory_order.admit(*operation);
  if (operation->countdown == Operation::Countdown::kFromCall) start_countdown(*operation, now);
  bool taken = false;
  guarded([&] {
    if (operation->type == kCollective) {
      const bool first = epoch.collectives.empty();
      epoch.collectives.push(std::static_pointer_cast<Collective>(operation));
      taken = true;
      epoch.detector.note_issued(epoch.collectives.issued() - 1);
      if (first) start_collective(now);
      run_collectives(now);
      // A stream of calls that each end at once has no wait in it, and must not starve transfers.
      run_transfers(now);
    } else {
      epoch.p2p.add(std::static_pointer_cast<Transfer>(operation));
      taken = true;
      epoch.p2p.begin(static_cast<Transfer&>(*operation));
      // After a recv this waits, so that a send which follows is offered before the recv accepts.
      if (operation->type == kSend) epoch.p2p.advance();
    }
    return true;
  });
  if (taken) return;
  operation->use.reset();
  throw Failure(*failure_);
}

void Engine::pin(Operation& operation) {
  if (operation.done() || !operation.attachment) return;
  operation.pinned = true;
  try {
    operation.attachment->pin();
  } catch (const std::exception&) {
    guarded([]() -> bool { throw; });
  }
}

bool Engine::advance(TimePoint now) {
  // A look at every link would cost several cache misses each, on a core that ranks take turns on.
  if (epoch_->only_waits_on_segment()) return false;
  return guarded([&] {
    bool moved = run_collectives(now);
    moved |= run_transfers(now);
    if (epoch_->agreement.active()) {
      moved |= read_messages(now);
      moved |= run_agreement(now);
    }
    return moved;
  });
}

void Engine::start_collective(TimePoint now) {
  Collective& oldest = *epoch_->collectives.pending().front();
  epoch_->peers.check_issued_by_all(oldest, oldest.sequence);
  start_countdown(oldest, now);
  epoch_->collectives.start_oldest();
}

bool Engine::run_collectives(TimePoint now) {
  Epoch& epoch = *epoch_;
  if (epoch.collectives.empty() || epoch.detector.diagnosing()) return false;
  if (!drainer_.clean()) return drainer_.drain(links_) || drainer_.clean();
  const Progress progress = epoch.collectives.step();
  if (progress == Progress::kMismatch) epoch.detector.diagnose(epoch.peers, now);
  if (progress != Progress::kDone) return progress != Progress::kBlocked;
  if (epoch.detector.busy()) check_timers(now);
  if (!epoch.collectives.empty()) start_collective(now);
  return true;
}

bool Engine::run_transfers(TimePoint now) {
  if (epoch_->p2p.pending().empty() && !epoch_->detector.diagnosing()) return false;
  const bool had_messages = read_messages(now);
  const bool moved = epoch_->p2p.advance();
  if (must_announce_leaving_) announce_leaving();
  return moved || had_messages;
}

bool Engine::withdraw(Transfer& recv, const SharedFailure& failure) {
  if (recv.done() || !epoch_->p2p.withdraw(recv, failure)) return false;
  guarded([&] { return announce_leaving(), true; });
  return true;
}

void Engine::cancel(Transfer& recv, const SharedFailure& failure) {
  if (failure_ || recv.epoch != membership().epoch || (recv.done() && recv.failure())) return;
  if (withdraw(recv, failure)) return;
  guarded([&] { return epoch_->p2p.put_back(recv, failure), true; });
}

// ---- Messages

bool Engine::check_peers(TimePoint now) {
  return guarded([&] {
    for (const auto& link : links_) {
      if (link) link->refresh();
    }
    const bool moved = read_messages(now);
    check_timers(now);
    Epoch& epoch = *epoch_;
    // Ranks that have left pass no failure on, so a rank that still waits pings all others itself.
    const bool pinged = epoch.heartbeat.tick(now, !idle(), epoch.peers.any_leaving());
    if (pinged && liveness_.fails_operations && epoch.working()) {
      if (auto silence = epoch.heartbeat.blame_silent(membership().rank, epoch.peers))
        fail(*silence);
    }
    excluded_.remove_if([](ExcludedPeers& excluded) { return !excluded.flush(); });
    return moved;
  });
}

bool Engine::read_messages(TimePoint now) {
  Epoch& epoch = *epoch_;
  bool moved = false;
  for (int peer = 0; peer < epoch.membership.size; ++peer) {
    for (int count = 0; count < kMessagesPerPass && !epoch.peers[peer].gone; ++count) {
      const std::optional<Frame> frame = epoch.messages.peek(peer);
      if (!frame) {
        check_link(peer, now);
        break;
      }
      try {
        take_message(peer, *frame, now);
      } catch (const Failure& failure) {
        fail(failure);
      }
      epoch.messages.pop(peer);
      moved = true;
      // The messages that follow a decision belong to the next round, or even the next epoch.
      if (epoch.agreement.has_decided()) return run_agreement(now);
      if (frame->unfetched > 0) break;  // Fetching one of these takes as long as a whole pass.
    }
  }
  if (moved && epoch.detector.busy()) check_timers(now);
  return moved;
}

void Engine::take_message(int peer, const Frame& frame, TimePoint now) {
  using enum MessageKind;
  if (frame.head.kind == 0 || frame.head.kind > static_cast<uint32_t>(kGoodbye)) {
    throw ProtocolError(peer, "a message of the unknown kind " + std::to_string(frame.head.kind));
  }
  const auto kind = static_cast<MessageKind>(frame.head.kind);
  Epoch& epoch = *epoch_;
  PeerStates::State& state = epoch.peers[peer];
  epoch.heartbeat.heard(peer);
  const bool from_old_epoch = state.rounds_decided < epoch.first_round;
  if (kind == kDecided) state.rounds_decided = frame.head.first + 1;
  if (from_old_epoch || kind == kPong) return;

  if (kind <= kCredit) {
    if (!failure_) epoch.p2p.receive(peer, frame);
  } else if (kind >= kVote && kind <= kDecided) {
    if (!voted_out_) epoch.agreement.receive(peer, frame);
  } else if (kind == kPing) {
    epoch.heartbeat.answer_ping(peer);
  } else if (kind == kLeaving) {
    epoch.peers.note_leaving(peer, frame.head.first);
    if (const Collective* oldest = epoch.collectives.find(epoch.collectives.completed())) {
      epoch.peers.check_issued_by_all(*oldest, oldest->sequence);
    }
    epoch.p2p.peer_is_leaving(peer);
  } else if (kind == kGoodbye) {
    state.said_goodbye = true;
    epoch.detector.note_goodbye(peer);
  } else {
    state.said_goodbye |= kind == kFailure;
    epoch.detector.receive(peer, frame, now);
  }
}

// Acts on the end of a link, once all of the peer's messages so far have been read.
void Engine::check_link(int peer, TimePoint now) {
  const Link& link = *links_[peer];
  const bool messages_ended = link.ended(Lane::kMessage);
  if (!messages_ended && !link.ended(Lane::kCollective)) return;
  Epoch& epoch = *epoch_;
  epoch.peers[peer].gone = messages_ended;
  epoch.agreement.lose(peer);
  // After our goodbye, a live peer ends the connection too, to say that it has read everything.
  if (failure_ || said_goodbye_) return;
  if (epoch.peers[peer].said_goodbye) {
    if (!messages_ended) return;
    epoch.detector.note_closed(peer);
    return epoch.p2p.peer_has_left(peer);
  }
  const Failure death(Cause::kPeer, name_rank(peer) + " " + link.fate(), {peer});
  // If only the collective lane has ended, the reason may still come as a message.
  if (!messages_ended) return epoch.detector.suspect(death, now);
  // What the peer sent before it died may complete a collective.
  while (run_collectives(now)) {
  }
  throw Failure(death);
}

// ---- Deadlines

void Engine::start_countdown(Operation& operation, TimePoint now) {
  if (operation.deadline != kNever) return;
  operation.deadline = now + operation.timeout;
  earliest_deadline_ = std::min(earliest_deadline_, operation.deadline);
}

void Engine::check_timers(TimePoint now) {
  if (const std::optional<Failure> failure = epoch_->detector.verdict(now)) return fail(*failure);
  if (epoch_->detector.diagnosing() || now < earliest_deadline_) return;
  TimePoint earliest = kNever;
  std::vector<Operation*> overdue;
  const auto check = [&](Operation& operation) {
    if (operation.deadline <= now) return overdue.push_back(&operation);
    earliest = std::min(earliest, operation.deadline);
  };
  for (const auto& collective : epoch_->collectives.pending()) check(*collective);
  for (const auto& transfer : epoch_->p2p.pending()) check(*transfer);
  for (Vote* vote : epoch_->agreement.waiting()) check(*vote);
  // It moves on only once nothing is overdue, so that an exception below loses no deadline.
  if (overdue.empty()) earliest_deadline_ = earliest;
  std::ranges::sort(overdue, {}, &Operation::deadline);
  for (Operation* operation : overdue) end_overdue(*operation, operation->timeout, now);
}

void Engine::expire(Operation& operation, Duration waited, TimePoint now) {
  guarded([&] { return end_overdue(operation, waited, now), true; });
}

void Engine::end_overdue(Operation& operation, Duration waited, TimePoint now) {
  if (operation.done()) return;
  if (operation.type == Operation::Type::kVote) {
    const Failure failure = epoch_->agreement.explain_delay(operation, waited);
    epoch_->agreement.give_up(operation, std::make_shared<const Failure>(named(failure)));
    return fail(failure);
  }
  if (epoch_->detector.diagnosing()) return;
  std::vector<int> peers;
  if (operation.type == Operation::Type::kCollective) {
    peers = awaited();
  } else {
    auto& transfer = static_cast<Transfer&>(operation);
    if (transfer.peer != Transfer::kAnyPeer) peers = {transfer.peer};
    const Failure unmatched(Cause::kDeadline,
                            "nothing was sent for " + transfer.describe() + " " +
                                within_timeout(waited) +
                                ". It has been withdrawn, and the group is still usable.",
                            peers);
    if (withdraw(transfer, std::make_shared<const Failure>(named(unmatched)))) return;
  }
  epoch_->detector.diagnose(epoch_->peers, now).about_deadline(operation, waited, std::move(peers));
}

TimePoint Engine::next_timer(TimePoint now) const {
  const Epoch& epoch = *epoch_;
  TimePoint next = std::min(epoch.detector.next_timer(now), epoch.heartbeat.next_round());
  if (!idle() && !epoch.detector.diagnosing()) next = std::min(next, earliest_deadline_);
  if (!epoch.agreement.active()) return next;
  return std::min(next, now + (kAgreementInterval * epoch.agreement.pace()));
}

// ---- Votes

void Engine::submit_vote(const std::shared_ptr<Vote>& vote, TimePoint now) {
  start_countdown(*vote, now);
  epoch_->agreement.submit(vote);
  // Peers that still wait in other operations must wake up in order to vote.
  guarded([&] {
    if (!vote->shrink) return false;
    const int rank = membership().rank;
    throw Failure(Cause::kAborted, name_rank(rank) + " called shrink().", {rank});
  });
  advance(now);
}

bool Engine::run_agreement(TimePoint now) {
  Agreement& agreement = epoch_->agreement;
  const std::optional<Decision> decision = agreement.advance(now);
  if (!decision) {
    if (Vote* vote = agreement.unattainable()) end_overdue(*vote, Duration(), now);
    return false;
  }
  const int rank = membership().rank;
  const std::vector<int> absent = (RankSet(membership().size, true) - decision->members).ranks();
  if (!decision->members.has(rank)) {
    const Failure failure(Cause::kPeer,
                          name_rank(rank) +
                              " was voted out: the others could not reach it, and went on without "
                              "it. Close the group, or reconfigure it.",
                          {rank});
    voted_out_ = std::make_shared<const Failure>(named(failure));
    agreement.give_up_all(voted_out_);
    fail(failure);
  } else if (!absent.empty()) {
    fail({Cause::kPeer,
          name_ranks(absent) + " died, left or fell silent, and took no part in agree().", absent});
  }
  agreement.settle(*decision);
  if (decision->regroup && !voted_out_ && !epoch_->working()) shrink_to(decision->members);
  return true;
}

void Engine::shrink_to(const RankSet& members) {
  Epoch& old = *epoch_;
  old.agreement.give_up_all(failure_);
  Links no_links(links_.size());
  try {
    survivors_ = members.ranks();
    const auto rank = std::ranges::find(survivors_, old.membership.rank) - survivors_.begin();
    const Membership next{static_cast<int>(rank), members.count(), old.membership.epoch + 1};
    Links kept(next.size);
    for (int peer = 0; peer < next.size; ++peer) {
      kept[peer] = std::move(links_[survivors_[peer]]);
      if (kept[peer]) kept[peer]->renumber(peer);
    }
    excluded_.emplace_back(std::exchange(links_, std::move(kept)), old.messages).flush();
    auto epoch = std::make_unique<Epoch>(next, old.collectives.topology().among(survivors_),
                                         MessageQueue(links_, old.messages, survivors_),
                                         old.agreement.round(), liveness_.silence, links_, ended_);
    for (int peer = 0; peer < next.size; ++peer) {
      epoch->peers[peer].rounds_decided = old.peers[survivors_[peer]].rounds_decided;
    }
    drainer_.regroup(survivors_, next.rank);
    roster_ = roster_.among(survivors_);
    epoch_ = std::move(epoch);
    failure_.reset();
  } catch (const std::bad_alloc&) {
    // The links may be half moved by now. So this rank ends them all, and the others see it leave.
    links_ = std::move(no_links);
    excluded_.clear();
    for (int peer = 0; peer < old.membership.size; ++peer) old.peers[peer].gone = true;
    failure_ = voted_out_ = out_of_memory_;
  }
}

// ---- Closing and sleeping

void Engine::leave(TimePoint now) {
  guarded([&] {
    if (failure_) return false;
    const auto closed = std::make_shared<const Failure>(closed_group(roster_.group));
    for (const auto& transfer : std::vector(epoch_->p2p.pending())) {
      if (transfer->countdown != Operation::Countdown::kFromWait) continue;
      if (!epoch_->p2p.withdraw(*transfer, closed)) start_countdown(*transfer, now);
    }
    must_announce_leaving_ = true;
    announce_leaving();
    return true;
  });
}

// Peers expect no send after this announcement, so it waits for those that are held back.
void Engine::announce_leaving() {
  if (!must_announce_leaving_ || epoch_->p2p.holds_any_back()) return;
  must_announce_leaving_ = false;
  epoch_->p2p.leave();
  epoch_->messages.announce(head_of(MessageKind::kLeaving, issued()));
}

bool Engine::finish() {
  guarded([&] {
    if (!std::exchange(said_goodbye_, true)) {
      epoch_->messages.announce(head_of(MessageKind::kGoodbye));
    }
    return false;
  });
  if (has_messages_to_send()) return false;
  bool finished = true;
  for (const auto& link : links_) finished &= !link || link->finish();
  return finished;
}

CoreSharing Engine::core_sharing() const {
  // Links that carry nothing do not learn where their peers run.
  const HostSegment* segment = epoch_->collectives.segment();
  if (segment != nullptr && segment->state() == HostSegment::State::kOpen) {
    return segment->awaits_own_core() ? CoreSharing::kSameCore : CoreSharing::kNone;
  }
  CoreSharing worst = CoreSharing::kNone;
  for (const auto& link : links_) {
    if (link) worst = std::max(worst, link->core_sharing());
  }
  return worst;
}

bool Engine::arm(std::vector<pollfd>& events, TimePoint now) {
  const bool collective = !epoch_->collectives.empty() && !epoch_->detector.diagnosing();
  for (int peer = 0; peer < membership().size; ++peer) {
    // A peer that has said goodbye may still have a collective's frames under way.
    if (links_[peer] && !(epoch_->peers[peer].gone && failure_)) {
      links_[peer]->arm(collective, events);
    }
  }
  if (HostSegment* segment = epoch_->collectives.segment()) segment->arm();
  const bool had_messages = guarded([&] { return read_messages(now); });
  return advance(now) || had_messages;
}

}  // namespace pgsdk
