#include "core/collectives/exchange.h"

#include <algorithm>

#include "core/memory/copy.h"
#include "core/transport/chunks.h"

namespace pgsdk {
namespace {

// Set by `python -m pgsdk bench --ops allreduce`.
constexpr size_t kLeastAim = 32 * kKiB;

}  // namespace

// Starts after this rank, so that the ranks do not all turn to the same peer at once.
template <typename Visit>
void Exchange::each_peer(const Visit& visit) {
  const size_t count = plan_->routes.size();
  for (size_t index = plan_->self + 1; index < plan_->self + count; ++index) {
    Route& route = plan_->routes[index < count ? index : index - count];
    visit(route, *links_[route.peer]);
  }
}

void Exchange::start(Plan& plan, Greeting greeting) {
  plan_ = &plan;
  greeting_ = greeting;
  balance_ = plan.is_told_balance ? 0 : greeting.balance;
  unheard_ = 0;
  size_t written = plan.result.remaining();
  each_peer([&](Route& route, Link&) {
    unheard_ += route.heard ? 0 : 1;
    const size_t bytes = route.data.remaining();
    route.fetches = !plan.reducer && bytes >= kLeastFetch && bytes <= kLargestFetchedPiece &&
                    route.landing.remaining() >= bytes / 2 && !shares_core();
    written += route.landing.remaining();
  });
  // A reduction has just read what it writes.
  cold_ = !plan.reducer && written >= kLeastCold;
  mismatch_ = spoiled_ = false;
}

// A lender must then be switched in once more, to see its loan come back.
bool Exchange::shares_core() {
  bool shares = false;
  each_peer([&](Route&, const Link& link) { shares |= link.rivalry() == Rivalry::kSameCore; });
  return shares;
}

Exchange::Step Exchange::step() {
  if (spoiled_) return Step::kBlocked;
  moved_ = fetched_ = false;
  each_peer([&](Route& route, Link& link) { send(route, link); });
  if (unheard_ > 0) each_peer([&](Route& route, Link& link) { hear(route, link); });
  if (mismatch_) return Step::kMismatch;
  if (unheard_ == 0 && plan_->hears_all && balance_ != 0) {
    // Only the two ranks whose pieces do not fit can tell, so every rank must learn of it.
    bool all_told = true;
    each_peer([&](const Route& route, Link&) { all_told = all_told && route.greeted; });
    return all_told ? Step::kMismatch : Step::kBlocked;
  }
  if (unheard_ == 0) {
    each_peer([&](Route& route, Link& link) { land(route, link); });
    if (plan_->result.remaining() > 0) plan_->reducer ? reduce(*plan_->reducer) : copy_own();
    if (!spoiled_ && finished()) return Step::kDone;
  }
  return moved_ ? Step::kMoved : Step::kBlocked;
}

void Exchange::send(Route& route, Link& link) {
  const size_t unreduced = plan_->reducer ? plan_->result.remaining() : 0;
  if (route.data.remaining() > unreduced &&
      !send_some(kData, route.data, route.data.remaining() - unreduced, route, link)) {
    return;
  }
  if (route.terms.remaining() > 0 || !route.greeted) {
    send_some(kTerms, route.terms, route.terms.remaining(), route, link);
  }
}

bool Exchange::send_some(uint32_t kind, Cursor& source, size_t available, Route& route,
                         Link& link) {
  const Head head{kind, route.greeted ? 0 : kGreets, greeting_.digest, greeting_.balance};
  Lending lending = kind == kData && route.fetches ? Lending::kFromAnywhere : Lending::kFromRegions;
  if (plan_->result_overwrites_terms) lending = Lending::kNever;
  const Sent sent = send_chunk(link, Lane::kCollective, head, source, available, lending, scratch_);
  if (sent == Sent::kNothing) return false;
  route.greeted = moved_ = true;
  return true;
}

void Exchange::hear(Route& route, Link& link) {
  if (route.heard) return;
  const std::optional<Frame> frame = link.peek(Lane::kCollective);
  if (!frame) return;
  const Greeting theirs = greeting_in(*frame, route.peer);
  mismatch_ |= theirs.digest != greeting_.digest;
  balance_ += theirs.balance;
  if (frame->body.empty() && !frame->borrowed) link.pop(Lane::kCollective);
  route.heard = moved_ = true;
  --unheard_;
}

void Exchange::land(Route& route, Link& link) {
  if (route.landing.remaining() == 0) return;
  if (const size_t run = route.landing.run(); run >= kLeastAim) {
    link.aim(Lane::kCollective, kData, {route.landing.direct(run), run});
  }
  const std::optional<Frame> frame = link.peek(Lane::kCollective);
  if (!frame || frame->head.kind != kData) return;
  if (frame->unfetched > 0 && std::exchange(fetched_, true)) return;
  spoiled_ |=
      !take_chunk(link, Lane::kCollective, route.peer, *frame, route.landing, cold_, scratch_);
  link.pop(Lane::kCollective);
  moved_ = true;
}

void Exchange::copy_own() {
  moved_ = true;
  if (plan_->codec) return convert(*plan_->codec);
  const size_t length = std::min(plan_->result.remaining(), kMaxChunk);
  write_chunk(plan_->result, plan_->own.read(length, scratch_), cold_);
}

void Exchange::convert(const Codec& codec) {
  const Cursor& wide = plan_->encodes ? plan_->own : plan_->result;
  const size_t floats =
      std::min(wide.remaining() / sizeof(float), codec.whole_units(kMaxChunk / sizeof(float)));
  size_t taken = floats * sizeof(float);
  size_t made = codec.bytes_for(floats);
  if (!plan_->encodes) std::swap(taken, made);
  const Codec::Function function = plan_->encodes ? codec.encode : codec.decode;
  const std::byte* in = plan_->own.read(taken, scratch_).data();
  plan_->result.fill(made, scratch_ + kMaxChunk,
                     [&](std::byte* out) { function(out, in, floats); });
}

// Points `terms_` at the other contributors' next bytes, and says how many all of them have.
size_t Exchange::collect_terms() {
  const size_t remaining = plan_->result.remaining();
  size_t length = std::min(remaining, kMaxChunk);
  terms_.clear();
  for (Route& route : plan_->routes) {
    if (&route == &plan_->routes[plan_->self]) {
      own_term_ = terms_.size();
      terms_.push_back(nullptr);
      continue;
    }
    if (plan_->result_overwrites_terms && route.terms.remaining() > 0) {
      length = std::min(length, remaining - route.terms.remaining());
    }
    if (!route.contributes) continue;
    // Even if another peer already holds this chunk up: a link only wakes for what was asked for.
    Link& link = *links_[route.peer];
    const std::optional<Frame> frame = link.peek(Lane::kCollective);
    if (!frame || frame->head.kind != kTerms ||
        (frame->borrowed && link.recalled(Lane::kCollective))) {
      length = 0;
      continue;
    }
    check_chunk(route.peer, frame->body.size(), remaining + route.term_bytes_used);
    terms_.push_back(frame->body.data() + route.term_bytes_used);
    route.term_bytes = frame->body.size();
    route.borrowed = frame->borrowed;
    length = std::min(length, route.term_bytes - route.term_bytes_used);
  }
  return length;
}

[[gnu::flatten]] void Exchange::reduce(const Reducer& reducer) {
  const size_t length = collect_terms();
  if (length == 0) return;
  moved_ = true;
  const bool replying = !plan_->result_overwrites_terms && can_reply_in_place(length);
  // Piece by piece, so that tensors that lie apart need no packing.
  for (size_t at = 0; at < length;) {
    const size_t run = std::min(plan_->own.run(), plan_->result.run());
    const size_t piece = run > 0 ? std::min(run, length - at) : length - at;
    terms_[own_term_] = plan_->own.read(piece, scratch_).data();
    plan_->result.fill(piece, scratch_ + kMaxChunk, [&](std::byte* out) {
      reducer(out, terms_, piece);
      if (!replying) return;
      each_peer([&](const Route& route, Link&) { copy_chunk(route.reply + at, out, piece); });
    });
    for (const std::byte*& term : terms_) term += piece;
    at += piece;
  }
  each_peer([&](Route& route, Link& link) {
    if (!route.contributes) return;
    spoiled_ |= route.borrowed && link.recalled(Lane::kCollective);
    route.term_bytes_used += length;
    if (route.term_bytes_used < route.term_bytes) return;
    route.term_bytes_used = 0;
    if (!replying) return link.pop(Lane::kCollective);
    route.data.skip(length);
    link.send_back(Lane::kCollective, Head{kData});
  });
}

// Whether each peer's terms can be overwritten with the result, and sent back as they lie.
bool Exchange::can_reply_in_place(size_t length) {
  bool possible = plan_->routes.size() > 1;
  each_peer([&](Route& route, Link& link) {
    possible = possible && route.greeted && route.data.remaining() == plan_->result.remaining() &&
               route.term_bytes == length &&
               (route.reply = link.reusable_body(Lane::kCollective)) != nullptr;
  });
  return possible;
}

bool Exchange::finished() {
  bool finished = plan_->result.remaining() == 0;
  each_peer([&](const Route& route, const Link& link) {
    finished = finished && route.greeted &&
               route.terms.remaining() + route.data.remaining() + route.landing.remaining() == 0 &&
               link.flushed(Lane::kCollective);
  });
  return finished;
}

void Exchange::add_awaited(std::vector<int>& peers) const {
  const bool needs_terms = plan_->reducer && plan_->result.remaining() > 0;
  for (const Route& route : plan_->routes) {
    const bool owes = !route.heard || (needs_terms && route.contributes);
    if (links_[route.peer] && (owes || route.landing.remaining() > 0)) peers.push_back(route.peer);
  }
}

}  // namespace pgsdk
