#include "core/fault/failure_detector.h"

#include "core/common/text.h"

namespace pgsdk {
namespace {

constexpr Duration kMaxDeferral = std::chrono::milliseconds(250);

}  // namespace

FailureDetector::FailureDetector(Membership membership, const Links& links, MessageQueue& messages,
                                 const CollectiveQueue& collectives, const P2PEngine& p2p)
    : membership_(membership),
      links_(links),
      messages_(messages),
      collectives_(collectives),
      p2p_(p2p) {}

Diagnosis& FailureDetector::diagnose(const PeerStates& peers, TimePoint now) {
  const uint64_t oldest = collectives_.completed();
  Diagnosis& diagnosis = diagnosis_.emplace(membership_, links_, collectives_.find(oldest), now);
  for (int peer = 0; peer < membership_.size; ++peer) {
    if (peers[peer].gone) diagnosis.excuse(peer);
  }
  messages_.post_to_all(head_of(MessageKind::kQuery, oldest));
  return diagnosis;
}

void FailureDetector::receive(int peer, const Frame& frame, TimePoint now) {
  // NOLINTNEXTLINE(*EnumCastOutOfRange): the engine has checked it
  const auto kind = static_cast<MessageKind>(frame.head.kind);
  if (kind == MessageKind::kQuery) {
    // A diagnosis ends in failure, so a peer has only one. Answers to more could pile up here.
    if (!queries_.emplace(peer, frame.head.first).second) {
      throw ProtocolError(peer, "a second query");
    }
    // A rank that has failed has sent its failure, which is the better answer.
    if (!stopped_) answer(peer, frame.head.first);
  } else if (kind == MessageKind::kReport) {
    if (diagnosis_) diagnosis_->add(peer, Report::decode(peer, frame.body));
  } else {
    MessageReader reader(peer, frame.body);
    const auto cause = static_cast<Cause>(reader.number(static_cast<uint64_t>(Cause::kAborted)));
    const std::string text = printable(reader.text());
    const Failure failure(cause, text, reader.numbers<int>(membership_.size, membership_.size - 1));
    defer(failure, std::min(frame.head.first, kSuspected - 1), now);
  }
}

void FailureDetector::announce(const Failure& failure) {
  MessageWriter writer;
  writer.number(static_cast<uint64_t>(failure.cause())).text(failure.what());
  messages_.announce(head_of(MessageKind::kFailure, collectives_.completed()),
                     writer.numbers(failure.ranks()).take());
}

void FailureDetector::answer(int peer, uint64_t sequence) {
  Report report;
  report.issued = collectives_.issued();
  report.transferring = !p2p_.pending().empty();
  if (const Collective* collective = collectives_.find(sequence)) {
    report.describe(*collective, peer);
  }
  messages_.post(peer, head_of(MessageKind::kReport), report.encode());
}

void FailureDetector::answer_again(uint64_t sequence) {
  for (const auto& [peer, asked] : queries_) {
    if (asked == sequence) answer(peer, sequence);
  }
}

void FailureDetector::defer(const Failure& failure, uint64_t sequence, TimePoint now) {
  if (stopped_ || (deferred_ && deferred_->sequence <= sequence)) return;
  deferred_ = {failure, sequence, now + kMaxDeferral};
}

void FailureDetector::note_goodbye(int peer) {
  if (deferred_ && deferred_->sequence == kSuspected && deferred_->failure.ranks()[0] == peer) {
    deferred_.reset();
  }
}

void FailureDetector::note_closed(int peer) {
  if (diagnosis_) diagnosis_->excuse(peer);
}

std::optional<Failure> FailureDetector::verdict(TimePoint now) const {
  if (deferred_) {
    const bool may_finish =
        !collectives_.empty() && !diagnosis_ && collectives_.completed() < deferred_->sequence;
    const bool certain = deferred_->sequence != kSuspected;
    if (now >= deferred_->due || (certain && !may_finish)) return deferred_->failure;
  }
  return diagnosis_ ? diagnosis_->conclude(now) : std::nullopt;
}

TimePoint FailureDetector::next_timer(TimePoint now) const {
  return std::min(diagnosis_ ? diagnosis_->due(now) : kNever, deferred_ ? deferred_->due : kNever);
}

Failure FailureDetector::root_cause(const Failure& failure) const {
  // A peer's failure came first, and is likely to be the cause of whatever followed.
  const bool from_peer = deferred_ && deferred_->sequence != kSuspected;
  const Failure& first = from_peer ? deferred_->failure : failure;
  // So did a mismatch that was only waiting for further calls.
  if (!diagnosis_ || first.cause() == Cause::kMismatch) return first;
  return diagnosis_->proven_mismatch().value_or(first);
}

void FailureDetector::stop() noexcept {
  stopped_ = true;
  diagnosis_.reset();
  deferred_.reset();
}

}  // namespace pgsdk
