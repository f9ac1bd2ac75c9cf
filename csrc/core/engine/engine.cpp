#include "core/engine/engine.h"

#include <algorithm>

#include "core/common/resources.h"
#include "core/common/text.h"

namespace pgsdk {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLoomTime = 250ms;
// How often a vote under way looks at its timers, and at the probes of lost peers.
constexpr Duration kAgreementInterval = 10ms;
// Bounds the time that one pass holds the engine.
constexpr int kMessagesPerPass = 8;

Failure decode_failure(int peer, Bytes body, int size) {
  MessageReader reader(peer, body);
  const auto cause = static_cast<Cause>(reader.number(static_cast<uint64_t>(Cause::kAborted)));
  const std::string message = printable(reader.text());
  return {cause, message, reader.numbers<int>(size, size - 1)};
}

std::string encode_failure(const Failure& failure) {
  MessageWriter writer;
  writer.number(static_cast<uint64_t>(failure.cause())).text(failure.what());
  return writer.numbers(failure.ranks()).take();
}

}  // namespace

Failure own_fault(int rank, const std::exception& error) {
  const bool memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  return {Cause::kPeer,
          name_rank(rank) + (memory ? " ran out of memory: " : " could not go on: ") +
              describe_exception(error) + ".",
          {rank}};
}

Engine::Parts::Parts(Engine& engine, Topology topology, MessageQueue queue, uint64_t round)
    : messages(std::move(queue)),
      schedule(engine.place_.rank, std::move(topology), engine.links_),
      p2p(engine.place_.rank, engine.links_, messages, engine.ended_),
      heartbeat(engine.place_.size, engine.liveness_.silence),
      agreement(engine.place_, round, engine.links_, messages, heartbeat, engine.ended_),
      first_round(round) {}

Engine::Engine(std::string name, int rank, Links links, Liveness liveness,
               const std::vector<int>& hosts)
    : name_(std::move(name)),
      place_{rank, static_cast<int>(links.size())},
      links_(std::move(links)),
      liveness_(liveness),
      parts_(std::make_unique<Parts>(*this, Topology(place_.size, hosts), MessageQueue(links_), 0)),
      sweeper_(links_.size()),
      peers_(links_.size()) {
  peers_[rank].gone = true;
  out_of_memory_ = std::make_shared<const Failure>(named(own_fault(rank, std::bad_alloc())));
}

// Whatever goes wrong inside the engine takes this one way out.
template <typename Action>
bool Engine::guarded(const Action& action) {
  bool moved = true;
  try {
    moved = action();
  } catch (const std::exception&) {
    fail_on_exception();
  }
  try {
    moved |= parts_->messages.flush();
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
      peers_.at(error.peer()).gone = true;
      parts_->agreement.lose(error.peer());
      fail({Cause::kPeer,
            name_rank(error.peer()) + " broke the protocol: it sent " + error.what() + ".",
            {error.peer()}});
    } catch (const std::exception& error) {
      fail(own_fault(place_.rank, error));
    }
  } catch (const std::exception&) {
    if (!failure_) end_pending(out_of_memory_);
  }
}

// So that ending operations needs no memory.
inline void Engine::make_room_to_end() {
  const size_t needed = ended_.size() + collectives_.size() + parts_->p2p.pending().size() +
                        parts_->agreement.queued() + 1;
  if (needed > ended_.capacity()) ended_.reserve(2 * needed);
}

void Engine::submit(const std::shared_ptr<Operation>& operation, TimePoint now) {
  const bool collective = operation->type == Operation::Type::kCollective;
  // A small send ends at once, and would otherwise not learn of a failure that is in the messages.
  if (operation->type == Operation::Type::kSend) guarded([&] { return read_messages(now); });
  // A shrink fails the group, and should not hide a better reason that is on its way.
  const bool vote = operation->type == Operation::Type::kVote;
  if (vote && static_cast<const Vote&>(*operation).shrink) patrol(now);
  if (operation->epoch != place_.epoch) {
    throw named({Cause::kAborted, "the group has shrunk. It is ready once shrink() has returned."});
  }
  if (const SharedFailure& obstacle = vote || voted_out_ ? voted_out_ : failure_) {
    throw Failure(*obstacle);
  }
  if (collectives_.size() + parts_->p2p.pending().size() >= kMaxPendingOperations) {
    refuse_more_operations();
  }
  make_room_to_end();
  if (vote) {
    start_countdown(*operation, now);
    return submit_vote(std::static_pointer_cast<Vote>(operation), now);
  }
  if (!hazards_.empty() || (collective ? !parts_->p2p.pending().empty() : working())) {
    order_after_pending(*operation);
  }
  if (operation->countdown == Operation::Countdown::kFromCall) start_countdown(*operation, now);
  bool taken = false;
  guarded([&] {
    if (collective) {
      collectives_.push_back(std::static_pointer_cast<Collective>(operation));
      taken = true;
      collectives_.back()->sequence = issued_++;
      if (queried_) report_call(issued_ - 1);
      if (collectives_.size() == 1) start_collective(now);
      run_collectives(now);
      // A stream of calls that each end at once has no wait in it, and must not starve transfers.
      run_transfers(now);
    } else {
      parts_->p2p.add(std::static_pointer_cast<Transfer>(operation));
      taken = true;
      parts_->p2p.begin(static_cast<Transfer&>(*operation));
      // After a recv, the accept is left for the send that may follow.
      if (operation->type == Operation::Type::kSend) parts_->p2p.advance();
    }
    // Last, as the first frames are on their way by now.
    if (!operation->done() && operation->attachment) {
      operation->pinned = true;
      operation->attachment->pin();
    }
    return true;
  });
  if (taken) return;
  operation->use.reset();
  throw Failure(*failure_);
}

void Engine::start_countdown(Operation& operation, TimePoint now) {
  if (operation.deadline != kNever) return;
  operation.deadline = now + operation.timeout;
  earliest_deadline_ = std::min(earliest_deadline_, operation.deadline);
}

void Engine::start_collective(TimePoint now) {
  check_leavers();
  Collective& collective = *collectives_.front();
  start_countdown(collective, now);
  only_objects_left_ = collective.silent;
  delivering_ = false;
  if (!only_objects_left_) parts_->schedule.start(collective);
}

bool Engine::advance(TimePoint now) {
  return guarded([&] {
    bool moved = run_collectives(now);
    moved |= run_transfers(now);
    if (parts_->agreement.active()) {
      moved |= read_messages(now);
      moved |= advance_agreement(now);
    }
    return moved;
  });
}

bool Engine::run_collectives(TimePoint now) {
  if (collectives_.empty() || diagnosis_) return false;
  if (!sweeper_.clean()) return sweeper_.sweep(links_) || sweeper_.clean();
  Collective& collective = *collectives_.front();
  if (!collective.is_free_to_start()) return false;
  if (collective.save_some() || collective.prepare_some()) return true;
  Delivery* const delivery = collective.delivery.get();
  if (delivery != nullptr && !std::exchange(delivering_, true)) delivery->start(parts_->p2p);
  const Exchange::Step step = only_objects_left_ ? Exchange::Step::kDone : parts_->schedule.step();
  if (step == Exchange::Step::kMismatch) inquire(now);
  if (step != Exchange::Step::kDone) return step != Exchange::Step::kBlocked;
  only_objects_left_ = true;
  if (delivery != nullptr) {
    const bool moved = delivery->advance(parts_->p2p);
    if (!delivery->finished()) return moved;
  }
  if (collective.after && collective.after->advance()) return true;
  collective.conclude(nullptr);
  ended_.push_back(std::move(collectives_.front()));
  collectives_.pop_front();
  ++completed_;
  if (looming_) check_timers(now);
  if (!collectives_.empty()) start_collective(now);
  return true;
}

bool Engine::run_transfers(TimePoint now) {
  if (parts_->p2p.pending().empty() && !diagnosis_) return false;
  const bool had_messages = read_messages(now);
  const bool moved = parts_->p2p.advance();
  if (must_announce_leaving_) announce_leaving();
  return moved || had_messages;
}

bool Engine::patrol(TimePoint now) {
  return guarded([&] {
    for (const auto& link : links_) {
      if (link) link->refresh();
    }
    const bool moved = read_messages(now);
    check_timers(now);
    check_heartbeats(now);
    outcasts_.remove_if([](Outcasts& outcasts) { return !outcasts.tend(); });
    return moved;
  });
}

bool Engine::read_messages(TimePoint now) {
  bool moved = false;
  for (int peer = 0; peer < place_.size; ++peer) {
    for (int count = 0; count < kMessagesPerPass && !peers_[peer].gone; ++count) {
      const std::optional<Frame> frame = parts_->messages.peek(peer);
      if (!frame) {
        check_link(peer, now);
        break;
      }
      try {
        take_message(peer, *frame, now);
      } catch (const Failure& failure) {
        fail(failure);
      }
      parts_->messages.pop(peer);
      moved = true;
      // The messages that follow a decision belong to the next round, or even to other ranks.
      if (parts_->agreement.has_decided()) return advance_agreement(now);
      if (frame->unfetched > 0) break;  // one of these takes as long as a whole pass
    }
  }
  if (moved && (diagnosis_ || looming_)) check_timers(now);
  return moved;
}

void Engine::take_message(int peer, const Frame& frame, TimePoint now) {
  const uint64_t first = frame.head.first;
  if (frame.head.kind == 0 || frame.head.kind > static_cast<uint32_t>(MessageKind::kGoodbye)) {
    throw ProtocolError(peer, "a message of the unknown kind " + std::to_string(frame.head.kind));
  }
  const auto kind = static_cast<MessageKind>(frame.head.kind);
  parts_->heartbeat.heard(peer);
  const bool stale = peers_[peer].rounds_decided < parts_->first_round;
  if (kind == MessageKind::kDecided) peers_[peer].rounds_decided = first + 1;
  if (stale) return;
  if (kind >= MessageKind::kVote && kind <= MessageKind::kDecided) {
    if (!voted_out_) parts_->agreement.receive(peer, frame);
    return;
  }
  switch (kind) {
    case MessageKind::kPing:
      // Any message is a sign of life, so there is no need to add one to a full lane.
      if (parts_->messages.clear_for(peer, 0))
        parts_->messages.post(peer, head_of(MessageKind::kPong));
      return;
    case MessageKind::kPong:
      return;
    case MessageKind::kQuery:
      // A diagnosis ends in failure, so there is only one. Unread answers would pile up here.
      if (std::exchange(peers_[peer].asked_about, first)) {
        throw ProtocolError(peer, "a second query");
      }
      queried_ = true;
      // A failed rank has sent its failure, which is the better answer.
      if (!failure_) answer_query(peer, first);
      return;
    case MessageKind::kReport:
      if (diagnosis_) diagnosis_->add(peer, Report::decode(peer, frame.body));
      return;
    case MessageKind::kFailure:
      peers_[peer].said_goodbye = true;
      // The highest count is kept for failures that are only suspected.
      return loom(decode_failure(peer, frame.body, place_.size), std::min(first, UINT64_MAX - 1),
                  now);
    case MessageKind::kLeaving:
      peers_[peer].last_issued = first;
      fewest_issued_by_leavers_ = std::min(fewest_issued_by_leavers_, first);
      check_leavers();
      return parts_->p2p.peer_is_leaving(peer);
    case MessageKind::kGoodbye:
      peers_[peer].said_goodbye = true;
      if (looming_ && looming_->sequence == UINT64_MAX && looming_->failure.ranks()[0] == peer) {
        looming_.reset();
      }
      return;
    default:
      if (!failure_) parts_->p2p.receive(peer, frame);
  }
}

void Engine::answer_query(int peer, uint64_t sequence) {
  Report report;
  report.issued = issued_;
  report.transferring = !parts_->p2p.pending().empty();
  if (sequence >= completed_ && sequence < issued_) {
    report.describe(*collectives_[sequence - completed_], peer);
  }
  parts_->messages.post(peer, head_of(MessageKind::kReport), report.encode());
}

// Answers again those who asked about this collective before it was issued.
void Engine::report_call(uint64_t sequence) {
  for (int peer = 0; peer < place_.size; ++peer) {
    if (peers_[peer].asked_about == sequence) answer_query(peer, sequence);
  }
}

// Called when all of the peer's messages so far has been read.
void Engine::check_link(int peer, TimePoint now) {
  const Link& link = *links_[peer];
  const bool messages_ended = link.ended(Lane::kMessage);
  if (!messages_ended && !link.ended(Lane::kCollective)) return;
  peers_[peer].gone = messages_ended;
  parts_->agreement.lose(peer);
  // After our goodbye, a live peer ends the connection too, to say that it has read everything.
  if (failure_ || said_goodbye_) return;
  if (peers_[peer].said_goodbye) {
    if (messages_ended && diagnosis_) diagnosis_->excuse(peer);
    if (messages_ended) parts_->p2p.peer_has_left(peer);
    return;
  }
  const Failure death(Cause::kPeer, name_rank(peer) + " " + link.fate(), {peer});
  // With only the collective lane ended, the reason may still be in the messages.
  if (!messages_ended) return loom(death, UINT64_MAX, now);
  // What the peer sent before it died may complete a collective.
  while (run_collectives(now)) {
  }
  throw Failure(death);
}

Leavers Engine::leavers() const {
  Leavers leavers;
  for (int peer = 0; peer < place_.size && fewest_issued_by_leavers_ != UINT64_MAX; ++peer) {
    if (const auto& issued = peers_[peer].last_issued) leavers.emplace_back(peer, *issued);
  }
  return leavers;
}

void Engine::check_leavers() const {
  if (collectives_.empty() || completed_ < fewest_issued_by_leavers_) return;
  std::vector<int> ranks;
  for (int peer = 0; peer < place_.size; ++peer) {
    if (peers_[peer].last_issued.value_or(UINT64_MAX) <= completed_) ranks.push_back(peer);
  }
  throw Failure(Cause::kPeer,
                "operation " + std::to_string(completed_) + ": " + name_ranks(ranks) +
                    " closed the group without calling " + collectives_.front()->describe() + ".",
                ranks);
}

void Engine::check_timers(TimePoint now) {
  if (looming_) {
    const bool told = looming_->sequence != UINT64_MAX;
    const bool may_finish = !collectives_.empty() && !diagnosis_ && completed_ < looming_->sequence;
    if (now >= looming_->due || (told && !may_finish)) return fail(Failure(looming_->failure));
  }
  if (diagnosis_) {
    if (const std::optional<Failure> failure = diagnosis_->conclude(now)) fail(*failure);
    return;
  }
  if (now < earliest_deadline_) return;
  earliest_deadline_ = kNever;
  std::vector<Operation*> overdue;
  const auto check = [&](Operation& operation) {
    if (operation.deadline <= now) return overdue.push_back(&operation);
    earliest_deadline_ = std::min(earliest_deadline_, operation.deadline);
  };
  for (const auto& collective : collectives_) check(*collective);
  for (const auto& transfer : parts_->p2p.pending()) check(*transfer);
  for (Vote* vote : parts_->agreement.waiting()) check(*vote);
  std::ranges::sort(overdue, {}, &Operation::deadline);
  for (Operation* operation : overdue) end_overdue(*operation, operation->timeout, now);
}

void Engine::expire(Operation& operation, Duration waited, TimePoint now) {
  guarded([&] { return end_overdue(operation, waited, now), true; });
}

void Engine::end_overdue(Operation& operation, Duration waited, TimePoint now) {
  if (operation.done()) return;
  if (operation.type == Operation::Type::kVote) {
    const Failure failure = parts_->agreement.explain_delay(operation, waited);
    parts_->agreement.give_up(operation, std::make_shared<const Failure>(named(failure)));
    return fail(failure);
  }
  if (diagnosis_) return;
  std::vector<int> awaited;
  if (operation.type == Operation::Type::kCollective) {
    awaited = this->awaited();
  } else {
    auto& transfer = static_cast<Transfer&>(operation);
    if (transfer.peer != Transfer::kAnyPeer) awaited = {transfer.peer};
    const Failure unmatched(Cause::kDeadline,
                            "nothing was sent for " + transfer.describe() + " " +
                                within_timeout(waited) +
                                ". It has been withdrawn, and the group is still usable.",
                            awaited);
    if (withdraw(transfer, std::make_shared<const Failure>(named(unmatched)))) return;
  }
  inquire(now).about_deadline(operation, waited, std::move(awaited));
}

bool Engine::withdraw(Transfer& recv, const SharedFailure& failure) {
  if (recv.done() || !parts_->p2p.withdraw(recv, failure)) return false;
  guarded([&] { return announce_leaving(), true; });
  return true;
}

void Engine::cancel(Transfer& recv, const SharedFailure& failure) {
  if (failure_ || recv.epoch != place_.epoch || (recv.done() && recv.failure())) return;
  if (withdraw(recv, failure)) return;
  guarded([&] { return parts_->p2p.put_back(recv, failure), true; });
}

Diagnosis& Engine::inquire(TimePoint now) {
  Diagnosis& diagnosis = diagnosis_.emplace(
      place_, links_, collectives_.empty() ? nullptr : collectives_.front().get(), now);
  for (int peer = 0; peer < place_.size; ++peer) {
    if (peers_[peer].gone) diagnosis.excuse(peer);
  }
  parts_->messages.post_to_all(head_of(MessageKind::kQuery, completed_));
  return diagnosis;
}

void Engine::loom(const Failure& failure, uint64_t sequence, TimePoint now) {
  if (failure_ || (looming_ && looming_->sequence <= sequence)) return;
  looming_ = {failure, sequence, now + kLoomTime};
}

void Engine::abort(std::string_view how) {
  guarded([&]() -> bool {
    const Failure failure(Cause::kAborted, name_rank(place_.rank) + " " + std::string(how) + ".",
                          {place_.rank});
    parts_->agreement.give_up_all(std::make_shared<const Failure>(named(failure)));
    throw Failure(failure);
  });
}

void Engine::report(const Failure& failure) {
  guarded([&]() -> bool { throw Failure(failure); });
}

Failure Engine::named(const Failure& failure) const {
  const std::string message = failure.what();
  const char* separator = message.starts_with("operation ") ? "\", " : "\": ";
  return {failure.cause(), "group \"" + name_ + separator + message, failure.ranks()};
}

void Engine::fail(const Failure& failure) {
  if (failure_) return;
  // A peer's failure came first, and is likely the cause of whatever followed.
  Failure first = looming_ && looming_->sequence != UINT64_MAX ? looming_->failure : failure;
  // So did a mismatch that only waited for more calls.
  if (diagnosis_ && first.cause() != Cause::kMismatch)
    first = diagnosis_->proven_mismatch().value_or(first);
  end_pending(std::make_shared<const Failure>(named(first)));
  // Passed on even if a peer told it first: that peer may not reach everyone.
  parts_->messages.announce(head_of(MessageKind::kFailure, completed_), encode_failure(first));
}

void Engine::end_pending(SharedFailure failure) noexcept {
  failure_ = std::move(failure);
  diagnosis_.reset();
  earliest_deadline_ = TimePoint();  // those of votes may have been passed over meanwhile
  looming_.reset();
  must_announce_leaving_ = false;
  for (const auto& link : links_) {
    if (link) link->recall();
  }
  // One by one, as a long chain of them would overflow the stack.
  each_pending([](const Operation& operation) {
    if (operation.use) operation.use->earlier.clear();
  });
  for (auto& collective : collectives_) {
    collective->conclude(failure_);
    ended_.push_back(std::move(collective));
  }
  collectives_.clear();
  parts_->p2p.fail_all(failure_);
}

void Engine::leave(TimePoint now) {
  guarded([&] {
    if (failure_) return false;
    const auto closed = std::make_shared<const Failure>(closed_group(name_));
    for (const auto& transfer : std::vector(parts_->p2p.pending())) {
      if (transfer->countdown != Operation::Countdown::kFromWait) continue;
      if (!parts_->p2p.withdraw(*transfer, closed)) start_countdown(*transfer, now);
    }
    must_announce_leaving_ = true;
    announce_leaving();
    return true;
  });
}

void Engine::announce_leaving() {
  if (!must_announce_leaving_ || parts_->p2p.holds_any_back()) return;
  must_announce_leaving_ = false;
  parts_->p2p.leave();
  parts_->messages.announce(head_of(MessageKind::kLeaving, issued_));
}

bool Engine::finish() {
  guarded([&] {
    if (!std::exchange(said_goodbye_, true))
      parts_->messages.announce(head_of(MessageKind::kGoodbye));
    return false;
  });
  if (!parts_->messages.empty()) return false;
  bool finished = true;
  for (const auto& link : links_) finished &= !link || link->finish();
  return finished;
}

Rivalry Engine::rivalry() const {
  Rivalry most = Rivalry::kNone;
  for (const auto& link : links_) {
    if (link) most = std::max(most, link->rivalry());
  }
  return most;
}

TimePoint Engine::next_timer(TimePoint now) const {
  TimePoint next = diagnosis_ ? diagnosis_->due(now) : idle() ? kNever : earliest_deadline_;
  if (looming_) next = std::min(next, looming_->due);
  if (parts_->agreement.active())
    next = std::min(next, now + (kAgreementInterval * parts_->agreement.pace()));
  return std::min(next, parts_->heartbeat.next_round());
}

bool Engine::arm(std::vector<pollfd>& events, TimePoint now) {
  for (int peer = 0; peer < place_.size; ++peer) {
    // A peer that said goodbye may still have a collective's frames under way.
    if (links_[peer] && !(peers_[peer].gone && failure_)) {
      links_[peer]->arm(!collectives_.empty() && !diagnosis_, events);
    }
  }
  const bool had_messages = guarded([&] { return read_messages(now); });
  return advance(now) || had_messages;
}

}  // namespace pgsdk
