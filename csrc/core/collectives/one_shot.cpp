#include "core/collectives/one_shot.h"

#include <algorithm>

#include "core/transport/chunks.h"

namespace pgsdk {

OneShot::OneShot(int rank, const Links& links)
    : rank_(rank), links_(links), operands_(links.size()) {
  // The list starts after this rank, so that the ranks do not all send to the same peer at once.
  const int size = static_cast<int>(links.size());
  for (int step = 1; step < size; ++step) peers_.push_back({(rank + step) % size});
}

[[gnu::flatten]] bool OneShot::start(const Collective& collective, Fingerprint fingerprint) {
  if (collective.parts().empty()) {
    reducer_ = nullptr;
    own_ = result_ = {};
    for (Peer& peer : peers_) peer.sent = peer.destination = {};
  } else if (collective.parts().size() > 1 || !lay_out(collective, collective.parts()[0])) {
    return false;
  }
  for (Peer& peer : peers_) {
    peer.fingerprint_sent = false;
    peer.frame.reset();
  }
  fingerprint_ = fingerprint;
  balance_ = fingerprint.balance;
  mismatch_ = written_ = false;
  return true;
}

// This sends what the direct algorithms do, and must change together with them.
bool OneShot::lay_out(const Collective& collective, const Collective::Part& part) {
  using enum CallKind;
  const CallKind kind = collective.kind();
  const int root = collective.root();
  bool fits = part.wire == nullptr;
  // A peer that uses a plan may expose a larger piece, or stage it for all its peers at once. It
  // never exposes the operands of a small allreduce.
  const bool to_all = kind == kAllreduce || kind == kBroadcast || kind == kAllgather;
  const auto is_small = [&](size_t bytes) {
    return (kind == kAllreduce || bytes < kMinExposedBytes) &&
           (!to_all || is_sent_whole(bytes, links_.size()));
  };
  const auto flat = [&](const Cursor& bytes) {
    fits = fits && is_small(bytes.remaining()) && bytes.run() == bytes.remaining();
    return std::span(bytes.direct(0), bytes.run());
  };
  const std::span<std::byte> all = flat(part.result);
  const std::span<std::byte> none;
  const bool in_place = kind == kAllreduce || kind == kReduce;
  reducer_ = part.reducer ? &*part.reducer : nullptr;
  own_ = in_place ? all : flat(part.own);
  result_ = kind == kBroadcast || (kind == kReduce && rank_ != root) ? none : all;
  for (Peer& peer : peers_) {
    if (!fits) return false;
    if (kind == kBroadcast) {
      peer.sent = rank_ == root ? all : none;
      peer.destination = peer.rank == root ? all : none;
    } else {
      peer.sent = part.sent.empty() ? own_ : flat(part.sent[peer.rank].bytes);
      peer.destination = part.expected.empty() ? result_ : flat(part.expected[peer.rank].bytes);
      if (kind == kReduce && peer.rank != root) peer.sent = none;
    }
    fits = fits &&
           std::max(peer.sent.size(), peer.destination.size()) <= links_[peer.rank]->max_body();
  }
  return fits;
}

Progress OneShot::step() {
  using enum Progress;
  bool moved = false;
  bool sent = true;
  for (Peer& peer : peers_) {
    Link& link = *links_[peer.rank];
    if (!peer.fingerprint_sent && link.can_send(Lane::kCollective, peer.sent.size())) {
      const uint32_t kind = reducer_ != nullptr || peer.sent.empty() ? kOperands : kData;
      link.send(Lane::kCollective,
                {kind, kHasFingerprint, fingerprint_.digest, fingerprint_.balance}, peer.sent);
      peer.fingerprint_sent = moved = true;
    }
    sent = sent && peer.fingerprint_sent;
  }
  bool received = true;
  for (Peer& peer : peers_) {
    if (peer.frame) continue;
    take_fingerprint(peer);
    moved = moved || peer.frame;
    received = received && peer.frame;
  }
  if (mismatch_) return kMismatch;
  if (!sent || !received) return moved ? kMoved : kBlocked;
  if (balance_ != 0) return kMismatch;
  if (!std::exchange(written_, true)) write_outputs();
  for (const Peer& peer : peers_) {
    if (!links_[peer.rank]->flushed(Lane::kCollective)) return moved ? kMoved : kBlocked;
  }
  return kDone;
}

[[gnu::always_inline]] inline void OneShot::take_fingerprint(Peer& peer) {
  peer.frame = links_[peer.rank]->peek(Lane::kCollective);
  if (!peer.frame) return;
  const Fingerprint theirs = fingerprint_in(*peer.frame, peer.rank);
  mismatch_ |= theirs.digest != fingerprint_.digest;
  balance_ += theirs.balance;
}

[[gnu::always_inline]] inline void OneShot::write_outputs() {
  for (const Peer& peer : peers_) {
    const Frame& frame = *peer.frame;  // NOLINT(*-unchecked-optional-access): all have arrived
    if (frame.exposed || frame.body.size() != peer.destination.size()) {
      throw misfit_chunk(peer.rank, frame.size(), peer.destination.size());
    }
    operands_[peer.rank] = frame.body.data();
  }
  operands_[rank_] = own_.data();
  if (!result_.empty() && reducer_ != nullptr)
    (*reducer_)(result_.data(), operands_, result_.size());
  if (!result_.empty() && reducer_ == nullptr) copy_chunk(result_.data(), own_.data(), own_.size());
  for (const Peer& peer : peers_) {
    if (reducer_ == nullptr && !peer.destination.empty()) {
      copy_chunk(peer.destination.data(), operands_[peer.rank], peer.destination.size());
    }
    links_[peer.rank]->pop(Lane::kCollective);
  }
}

std::vector<int> OneShot::awaited() const {
  std::vector<int> peers;
  for (const Peer& peer : peers_) {
    if (!peer.frame) peers.push_back(peer.rank);
  }
  return peers;
}

}  // namespace pgsdk
