#include "core/collectives/one_shot.h"

#include <algorithm>

#include "core/collectives/planner.h"
#include "core/transport/chunks.h"

namespace pgsdk {

OneShot::OneShot(int rank, const Links& links) : rank_(rank), links_(links), terms_(links.size()) {
  // From after this rank, so that the ranks do not all turn to the same peer at once.
  const int size = static_cast<int>(links.size());
  for (int step = 1; step < size; ++step) legs_.push_back({(rank + step) % size});
}

bool OneShot::start(const Collective& collective, Greeting greeting) {
  if (collective.pattern() == Collective::Pattern::kNothing) {
    reducer_ = nullptr;
    own_ = result_ = {};
    for (Leg& leg : legs_) leg.sent = leg.landing = {};
  } else if (collective.parts().size() > 1 || !lay_out(collective, collective.parts()[0])) {
    return false;
  }
  for (Leg& leg : legs_) {
    leg.greeted = false;
    leg.frame.reset();
  }
  greeting_ = greeting;
  balance_ = greeting.balance;
  mismatch_ = written_ = false;
  return true;
}

// Who sends what is as in `Planner::direct_*`, and the two must change together.
bool OneShot::lay_out(const Collective& collective, const Collective::Part& part) {
  using enum Collective::Pattern;
  const Collective::Pattern pattern = collective.pattern();
  const int root = collective.root();
  bool fits = part.wire == nullptr;
  // A peer that takes the other way may lend a larger piece, but never a whole allreduce's terms.
  const auto is_small = [&](size_t bytes) {
    return pattern == kAllreduce ? is_reduced_whole(bytes, links_.size()) : bytes < kLeastLoan;
  };
  const auto flat = [&](const Cursor& bytes) {
    fits = fits && is_small(bytes.remaining()) && bytes.run() == bytes.remaining();
    return std::span(bytes.direct(0), bytes.run());
  };
  const std::span<std::byte> all = flat(part.result);
  const std::span<std::byte> none;
  const bool in_place = pattern == kAllreduce || pattern == kReduce;
  reducer_ = part.reducer ? &*part.reducer : nullptr;
  own_ = in_place ? all : flat(part.own);
  result_ = pattern == kBroadcast || (pattern == kReduce && rank_ != root) ? none : all;
  for (Leg& leg : legs_) {
    if (!fits) return false;
    if (pattern == kBroadcast) {
      leg.sent = rank_ == root ? all : none;
      leg.landing = leg.peer == root ? all : none;
    } else {
      leg.sent = part.sent.empty() ? own_ : flat(part.sent[leg.peer].bytes);
      leg.landing = part.expected.empty() ? result_ : flat(part.expected[leg.peer].bytes);
      if (pattern == kReduce && leg.peer != root) leg.sent = none;
    }
    fits = fits && std::max(leg.sent.size(), leg.landing.size()) <= links_[leg.peer]->max_body();
  }
  return fits;
}

Exchange::Step OneShot::step() {
  using enum Exchange::Step;
  bool moved = false;
  bool greeted = true;
  for (Leg& leg : legs_) {
    Link& link = *links_[leg.peer];
    if (!leg.greeted && link.can_send(Lane::kCollective, leg.sent.size())) {
      const uint32_t kind = reducer_ != nullptr || leg.sent.empty() ? kTerms : kData;
      link.send(Lane::kCollective, {kind, kGreets, greeting_.digest, greeting_.balance}, leg.sent);
      leg.greeted = moved = true;
    }
    greeted = greeted && leg.greeted;
  }
  bool heard = true;
  for (Leg& leg : legs_) {
    if (leg.frame) continue;
    hear(leg);
    moved = moved || leg.frame;
    heard = heard && leg.frame;
  }
  if (mismatch_) return kMismatch;
  if (!greeted || !heard) return moved ? kMoved : kBlocked;
  if (balance_ != 0) return kMismatch;
  if (!std::exchange(written_, true)) write_outputs();
  for (const Leg& leg : legs_) {
    if (!links_[leg.peer]->flushed(Lane::kCollective)) return moved ? kMoved : kBlocked;
  }
  return kDone;
}

void OneShot::hear(Leg& leg) {
  leg.frame = links_[leg.peer]->peek(Lane::kCollective);
  if (!leg.frame) return;
  const Greeting theirs = greeting_in(*leg.frame, leg.peer);
  mismatch_ |= theirs.digest != greeting_.digest;
  balance_ += theirs.balance;
}

void OneShot::write_outputs() {
  for (const Leg& leg : legs_) {
    const Frame& frame = *leg.frame;  // NOLINT(*-unchecked-optional-access): all are heard
    if (frame.borrowed || frame.body.size() != leg.landing.size()) {
      throw misfit_chunk(leg.peer, frame.size(), leg.landing.size());
    }
    terms_[leg.peer] = frame.body.data();
  }
  terms_[rank_] = own_.data();
  if (!result_.empty() && reducer_ != nullptr) (*reducer_)(result_.data(), terms_, result_.size());
  if (!result_.empty() && reducer_ == nullptr) copy_chunk(result_.data(), own_.data(), own_.size());
  for (const Leg& leg : legs_) {
    if (reducer_ == nullptr && !leg.landing.empty()) {
      copy_chunk(leg.landing.data(), terms_[leg.peer], leg.landing.size());
    }
    links_[leg.peer]->pop(Lane::kCollective);
  }
}

std::vector<int> OneShot::awaited() const {
  std::vector<int> peers;
  for (const Leg& leg : legs_) {
    if (!leg.frame) peers.push_back(leg.peer);
  }
  return peers;
}

}  // namespace pgsdk
