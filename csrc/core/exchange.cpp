#include "core/exchange.h"

#include <algorithm>

#include "core/copy.h"

namespace pgsdk {
namespace {

// A frame's kind. Its tag is 1 if `first` and `second` hold a greeting.
constexpr uint32_t kTerms = 1;
constexpr uint32_t kData = 2;

// Set by `python -m pgsdk bench --ops allreduce`.
constexpr size_t kReplyBlock = 4 * kKiB;

// Only the last chunk may end inside a cache line, so none ends inside an element.
void check_chunk(int peer, size_t size, size_t remaining) {
  if (size == remaining || (size > 0 && size < remaining && size % kCacheLine == 0)) return;
  throw ProtocolError(peer, "a chunk of " + std::to_string(size) + " bytes with " +
                                std::to_string(remaining) + " to go");
}

}  // namespace

Exchange::Exchange(int rank, const Links& links)
    : rank_(rank),
      links_(links),
      scratch_(std::make_unique_for_overwrite<std::byte[]>(2 * kMaxChunk)),
      terms_(links.size()),
      term_frame_sizes_(links.size()),
      replies_(links.size()) {}

void Exchange::start(Plan& plan, Greeting greeting) {
  plan_ = &plan;
  greeting_ = greeting;
  balance_ = greeting.balance;
  unheard_ = links_.size() - 1;
  mismatch_ = false;
}

// Starts after this rank, so that the ranks do not all turn to the same peer at once.
template <typename Visit>
void Exchange::each_peer(const Visit& visit) {
  const int size = static_cast<int>(links_.size());
  for (int distance = 1; distance < size; ++distance) {
    const int peer = rank_ + distance < size ? rank_ + distance : rank_ + distance - size;
    visit(peer, plan_->routes[peer], *links_[peer]);
  }
}

Exchange::Step Exchange::step() {
  moved_ = false;
  each_peer([&](int, Route& route, Link& link) { send(route, link); });
  if (unheard_ > 0) each_peer([&](int peer, Route& route, Link& link) { hear(peer, route, link); });
  if (mismatch_ || (unheard_ == 0 && balance_ != 0)) return Step::kMismatch;
  if (unheard_ == 0) {
    each_peer([&](int peer, Route& route, Link& link) { land(peer, route, link); });
    if (plan_->result.remaining() > 0) plan_->reducer ? reduce(*plan_->reducer) : copy_own();
    if (finished()) return Step::kDone;
  }
  return moved_ ? Step::kMoved : Step::kBlocked;
}

void Exchange::send(Route& route, Link& link) {
  const size_t unreduced = plan_->reducer ? plan_->result.remaining() : 0;
  if (route.data.remaining() > unreduced &&
      !send_chunk(kData, route.data, route.data.remaining() - unreduced, route, link)) {
    return;
  }
  if (route.terms.remaining() > 0 || !route.greeted) {
    send_chunk(kTerms, route.terms, route.terms.remaining(), route, link);
  }
}

bool Exchange::send_chunk(uint32_t kind, Cursor& source, size_t available, Route& route,
                          Link& link) {
  const size_t length = std::min(available, link.max_body());
  if (!link.can_send(Lane::kCollective, length)) return false;
  const Head head{kind, route.greeted ? 0 : 1, greeting_.digest, greeting_.balance};
  link.send(Lane::kCollective, head, source.read(length, scratch_.get()));
  route.greeted = moved_ = true;
  return true;
}

void Exchange::hear(int peer, Route& route, Link& link) {
  if (route.heard) return;
  const std::optional<Frame> frame = link.peek(Lane::kCollective);
  if (!frame) return;
  if (frame->head.tag != 1) throw ProtocolError(peer, "data before an operation's header");
  mismatch_ |= frame->head.first != greeting_.digest;
  balance_ += frame->head.second;
  if (frame->body.empty()) link.pop(Lane::kCollective);
  route.heard = moved_ = true;
  --unheard_;
}

void Exchange::land(int peer, Route& route, Link& link) {
  if (route.landing.remaining() == 0) return;
  const std::optional<Frame> frame = link.peek(Lane::kCollective);
  if (!frame || frame->head.kind != kData) return;
  check_chunk(peer, frame->body.size(), route.landing.remaining());
  route.landing.write(frame->body);
  link.pop(Lane::kCollective);
  moved_ = true;
}

void Exchange::copy_own() {
  const size_t length = std::min(plan_->result.remaining(), kMaxChunk);
  plan_->result.write(plan_->own.read(length, scratch_.get()));
  moved_ = true;
}

void Exchange::reduce(const Reducer& reducer) {
  Cursor& result = plan_->result;
  size_t length = std::min(result.remaining(), kMaxChunk);
  each_peer([&](int peer, Route& route, Link& link) {
    if (plan_->result_overwrites_terms) {
      length = std::min(length, result.remaining() - route.terms.remaining());
    }
    // Even if another peer already holds this chunk up: a link only wakes for what was asked for.
    const std::optional<Frame> frame = link.peek(Lane::kCollective);
    if (!frame || frame->head.kind != kTerms) {
      length = 0;
      return;
    }
    check_chunk(peer, frame->body.size(), result.remaining() + route.term_bytes_used);
    terms_[peer] = frame->body.data() + route.term_bytes_used;
    term_frame_sizes_[peer] = frame->body.size();
    length = std::min(length, frame->body.size() - route.term_bytes_used);
  });
  if (length == 0) return;

  terms_[rank_] = plan_->own.read(length, scratch_.get()).data();
  if (std::byte* out = result.direct(length)) {
    if (reduce_and_send_back(reducer, out, length)) return;
    reducer(out, terms_, length);
    result.skip(length);
  } else {
    std::byte* packed = scratch_.get() + kMaxChunk;
    reducer(packed, terms_, length);
    result.write({packed, length});
  }
  each_peer([&](int peer, Route& route, Link& link) {
    route.term_bytes_used += length;
    if (route.term_bytes_used < term_frame_sizes_[peer]) return;
    route.term_bytes_used = 0;
    link.pop(Lane::kCollective);
  });
  moved_ = true;
}

// Overwrites each peer's terms with the result while both are in the first-level cache, which
// saves a pass over the chunk. False if that cannot be done for every peer.
bool Exchange::reduce_and_send_back(const Reducer& reducer, std::byte* out, size_t length) {
  bool possible = links_.size() > 1;
  each_peer([&](int peer, Route& route, Link& link) {
    possible = possible && route.greeted && route.data.remaining() == plan_->result.remaining() &&
               term_frame_sizes_[peer] == length &&
               (replies_[peer] = link.reusable_body(Lane::kCollective)) != nullptr;
  });
  if (!possible) return false;
  for (size_t at = 0; at < length; at += kReplyBlock) {
    const size_t block = std::min(kReplyBlock, length - at);
    reducer(out + at, terms_, block);
    each_peer([&](int peer, Route&, Link&) { copy_chunk(replies_[peer] + at, out + at, block); });
    for (const std::byte*& term : terms_) term += block;
  }
  plan_->result.skip(length);
  each_peer([&](int, Route& route, Link& link) {
    route.data.skip(length);
    link.send_back(Lane::kCollective, Head{kData});
  });
  moved_ = true;
  return true;
}

bool Exchange::finished() const {
  if (plan_->result.remaining() > 0) return false;
  for (size_t peer = 0; peer < links_.size(); ++peer) {
    if (!links_[peer]) continue;
    const Route& route = plan_->routes[peer];
    const size_t left =
        route.terms.remaining() + route.data.remaining() + route.landing.remaining();
    if (left > 0 || !route.greeted || !links_[peer]->flushed(Lane::kCollective)) return false;
  }
  return true;
}

std::vector<int> Exchange::awaited() const {
  std::vector<int> peers;
  const bool needs_terms = plan_->reducer && plan_->result.remaining() > 0;
  for (int peer = 0; peer < static_cast<int>(links_.size()); ++peer) {
    const Route& route = plan_->routes[peer];
    if (links_[peer] && (!route.heard || needs_terms || route.landing.remaining() > 0)) {
      peers.push_back(peer);
    }
  }
  return peers;
}

}  // namespace pgsdk
