#include "core/collectives/exchange.h"

#include <algorithm>

#include "core/collectives/local_steps.h"
#include "core/transport/chunks.h"

namespace pgsdk {
namespace {

// From this size on, data is received straight into the output.
// Set by `python -m pgsdk bench --ops allreduce`.
constexpr size_t kMinDirectReceive = 32 * kKiB;

// In a round that only moves data, a rank sends large chunks over this many sockets at a time, so
// that they keep their size. It sends to the ranks after it and reads from those before it, nearest
// first. The nearest pair that is unfinished is thus always served by both of its ranks.
constexpr size_t kWindow = kBulkBudget / kMaxChunk;

bool needs_window(const Cursor& bytes, const Link& link) {
  return link.shared_memory() == nullptr && bytes.remaining() > link.max_body();
}

}  // namespace

// It starts after this rank, so that the ranks do not all send to the same peer at once.
template <typename Visit>
void Exchange::each_peer(const Visit& visit) {
  const size_t count = plan_->edges.size();
  for (size_t index = plan_->self + 1; index < plan_->self + count; ++index) {
    Edge& edge = plan_->edges[index < count ? index : index - count];
    visit(edge, *links_[edge.peer]);
  }
}

void Exchange::start(Plan& plan, Fingerprint fingerprint) {
  plan_ = &plan;
  fingerprint_ = fingerprint;
  balance_ = plan.is_told_balance ? 0 : fingerprint.balance;
  fingerprints_missing_ = 0;
  size_t served = 0;
  size_t contributors = 0;
  const bool shared_core = !plan.reducer && shares_core();
  each_peer([&](Edge& edge, Link&) {
    fingerprints_missing_ += edge.fingerprint_received ? 0 : 1;
    const size_t bytes = edge.data.remaining();
    edge.fetches = !plan.reducer && bytes <= kMaxFetchedPiece &&
                   bytes >= (shared_core ? kMinFetchedOnSharedCore : kMinFetchedBytes) &&
                   edge.destination.remaining() >= bytes / 2;
    served += bytes + edge.operands.remaining() > 0 ? 1 : 0;
    contributors += edge.contributes ? 1 : 0;
  });
  // A reduction needs a chunk from each contributor at once, so those share its memory.
  busy_ = std::max<size_t>({1, served, plan.reducer ? contributors : 0});
  windowed_ = !plan.reducer && plan.edges.size() > kWindow + 1;
  choose_multicast();
  target_ = target_of(plan);
  mismatch_ = revoked_ = false;
}

// Data in a region is left out, as peers read that where it lies.
void Exchange::choose_multicast() {
  const Cursor* data = nullptr;
  size_t readers = 0;
  size_t max_body = kMaxChunk;
  each_peer([&](const Edge& edge, const Link& link) {
    if (edge.data.remaining() == 0 || (data != nullptr && edge.data != *data)) return;
    data = &edge.data;
    max_body = std::min(max_body, link.max_body());
    ++readers;
  });
  const bool pays =
      readers > 1 && data->region() == nullptr &&
      (data->remaining() > max_body || !is_sent_whole(data->remaining(), readers + 1));
  multicast_ = pays ? data : nullptr;
  if (pays) each_peer([&](Edge& edge, Link&) { edge.multicast = edge.data == *data; });
}

bool Exchange::shares_core() {
  bool shares = false;
  each_peer(
      [&](Edge&, const Link& link) { shares |= link.core_sharing() == CoreSharing::kSameCore; });
  return shares;
}

Progress Exchange::step() {
  if (revoked_) return Progress::kBlocked;
  moved_ = fetched_ = false;
  workspace_.outbox(Lane::kCollective).start_pass();
  if (multicast_ != nullptr && sendable(*multicast_) > 0) multicast();
  send_to_all();
  if (fingerprints_missing_ > 0)
    each_peer([&](Edge& edge, Link& link) { take_fingerprint(edge, link); });
  if (mismatch_) return Progress::kMismatch;
  if (fingerprints_missing_ == 0 && plan_->knows_total_balance && balance_ != 0) {
    // Only the two ranks whose pieces do not fit can tell, so every rank must learn of it.
    bool all_told = true;
    each_peer([&](const Edge& edge, Link&) { all_told = all_told && edge.fingerprint_sent; });
    return all_told ? Progress::kMismatch : Progress::kBlocked;
  }
  if (fingerprints_missing_ == 0) {
    receive_from_all();
    if (plan_->result.remaining() > 0) plan_->reducer ? reduce(*plan_->reducer) : copy_or_convert();
    if (!revoked_ && finished()) return Progress::kDone;
  }
  return moved_ ? Progress::kMoved : Progress::kBlocked;
}

Head Exchange::head_for(uint32_t kind, const Edge& edge) const {
  return {kind, edge.fingerprint_sent ? 0 : kHasFingerprint, fingerprint_.digest,
          fingerprint_.balance};
}

// The data of a reduction is its result, which can be sent only as far as it has been made.
size_t Exchange::sendable(const Cursor& data) const {
  const size_t unreduced = plan_->reducer ? plan_->result.remaining() : 0;
  return data.remaining() - std::min(data.remaining(), unreduced);
}

// Stages one chunk for all the peers on this host that get the same data.
void Exchange::multicast() {
  constexpr Lane kLane = Lane::kCollective;
  bool open = true;
  readers_.clear();
  multicast_ = nullptr;
  each_peer([&](Edge& edge, Link& link) {
    if (!edge.multicast) return;
    open &= link.open();
    edge.multicast = link.transport() == nullptr || link.shared_memory() != nullptr;
    if (!edge.multicast) return;
    readers_.push_back(link.shared_memory());
    multicast_ = &edge.data;
  });
  if (!open || multicast_ == nullptr) return;
  Cursor source = *multicast_;
  size_t length = std::min(sendable(source), kMaxChunk);
  Outbox& outbox = workspace_.outbox(kLane);
  std::byte* const room = outbox.reserve(readers_, length);
  // As in `send_chunk`, peers that have read everything get a small chunk if the outbox is full.
  bool possible = true;
  each_peer([&](const Edge& edge, Link& link) {
    if (room != nullptr || !edge.multicast || !possible) return;
    length = std::min(length, link.max_body());
    possible = link.shared_memory()->unread(kLane) == 0 && link.can_send(kLane, length);
  });
  if (!possible) return;
  workspace_.pack(room != nullptr ? room : workspace_.scratch(), source, length);
  each_peer([&](Edge& edge, Link& link) {
    if (!edge.multicast) return;
    room != nullptr ? outbox.send(*link.shared_memory(), head_for(kData, edge), length)
                    : link.send(kLane, head_for(kData, edge), {workspace_.scratch(), length});
    edge.data = source;
    edge.fingerprint_sent = moved_ = true;
  });
}

void Exchange::send_to_all() {
  size_t unfinished = 0;
  each_peer([&](Edge& edge, Link& link) {
    const bool large = windowed_ && needs_window(edge.data, link);
    const size_t available = edge.multicast ? 0 : sendable(edge.data);
    const bool stuck = available > 0 && (!large || unfinished < kWindow) &&
                       !send_some(kData, edge.data, available, edge, link);
    if (!stuck && (edge.operands.remaining() > 0 || !edge.fingerprint_sent)) {
      send_some(kOperands, edge.operands, edge.operands.remaining(), edge, link);
    }
    if (windowed_ && link.shared_memory() == nullptr &&
        (needs_window(edge.data, link) || !link.flushed(Lane::kCollective))) {
      ++unfinished;
    }
  });
}

bool Exchange::send_some(uint32_t kind, Cursor& source, size_t available, Edge& edge, Link& link) {
  Exposure exposure =
      kind == kData && edge.fetches ? Exposure::kFromAnywhere : Exposure::kFromRegions;
  if (plan_->result_overwrites_operands) exposure = Exposure::kNever;
  const size_t busy =
      windowed_ && link.shared_memory() == nullptr ? std::min(busy_, kWindow) : busy_;
  const Sent sent = send_chunk(link, Lane::kCollective, head_for(kind, edge), source, available,
                               exposure, busy, workspace_);
  if (sent == Sent::kNothing) return false;
  edge.fingerprint_sent = moved_ = true;
  return true;
}

void Exchange::receive_from_all() {
  const size_t count = plan_->edges.size();
  size_t unfinished = 0;
  for (size_t index = plan_->self + count - 1; index > plan_->self; --index) {
    Edge& edge = plan_->edges[index < count ? index : index - count];
    Link& link = *links_[edge.peer];
    if (windowed_ && needs_window(edge.destination, link) && ++unfinished > kWindow) continue;
    receive_data(edge, link);
  }
}

void Exchange::take_fingerprint(Edge& edge, Link& link) {
  if (edge.fingerprint_received) return;
  const std::optional<Frame> frame = link.peek(Lane::kCollective);
  if (!frame) return;
  const Fingerprint theirs = fingerprint_in(*frame, edge.peer);
  mismatch_ |= theirs.digest != fingerprint_.digest;
  balance_ += theirs.balance;
  if (frame->body.empty() && !frame->exposed) link.pop(Lane::kCollective);
  edge.fingerprint_received = moved_ = true;
  --fingerprints_missing_;
}

void Exchange::receive_data(Edge& edge, Link& link) {
  if (edge.destination.remaining() == 0) return;
  if (const size_t run = edge.destination.run(); run >= kMinDirectReceive) {
    if (link.open())
      link.transport()->receive_into(Lane::kCollective, kData, {edge.destination.direct(run), run});
  }
  const std::optional<Frame> frame = link.peek(Lane::kCollective);
  if (!frame || frame->head.kind != kData) return;
  if (frame->unfetched > 0 && std::exchange(fetched_, true)) return;
  revoked_ |= !take_chunk(link, Lane::kCollective, edge.peer, *frame, edge.destination, target_,
                          workspace_);
  link.pop(Lane::kCollective);
  moved_ = true;
}

void Exchange::copy_or_convert() {
  moved_ = true;
  plan_->codec ? convert(*plan_->codec) : copy_own(*plan_, kMaxChunk, target_, workspace_);
}

void Exchange::convert(const Codec& codec) {
  const Cursor& wide = plan_->encodes ? plan_->own : plan_->result;
  const size_t floats =
      std::min(wide.remaining() / sizeof(float), codec.whole_units(kMaxChunk / sizeof(float)));
  size_t taken = floats * sizeof(float);
  size_t made = codec.bytes_for(floats);
  if (!plan_->encodes) std::swap(taken, made);
  const Codec::Function function = plan_->encodes ? codec.encode : codec.decode;
  const std::byte* in = plan_->own.read(taken, workspace_.scratch()).data();
  plan_->result.fill(made, workspace_.scratch() + kMaxChunk,
                     [&](std::byte* out) { function(out, in, floats); });
}

// Points `operands_` at each contributing peer's next bytes, and returns how many all of them have.
size_t Exchange::collect_operands() {
  const size_t remaining = plan_->result.remaining();
  size_t length = std::min(remaining, kMaxChunk);
  operands_.clear();
  for (Edge& edge : plan_->edges) {
    if (&edge == &plan_->edges[plan_->self]) {
      operands_.push_back(nullptr);
      continue;
    }
    if (plan_->result_overwrites_operands && edge.operands.remaining() > 0) {
      length = std::min(length, remaining - edge.operands.remaining());
    }
    if (!edge.contributes) continue;
    // Every socket is peeked at, because it wakes a sleeping thread only for what it was asked.
    Link& link = *links_[edge.peer];
    if (length == 0 && link.shared_memory() != nullptr) continue;
    const std::optional<Frame> frame = link.peek(Lane::kCollective);
    if (!frame || frame->head.kind != kOperands || is_revoked(link, Lane::kCollective, *frame)) {
      length = 0;
      continue;
    }
    check_chunk(edge.peer, frame->body.size(), remaining + edge.operand_bytes_used);
    operands_.push_back(frame->body.data() + edge.operand_bytes_used);
    edge.operand_bytes = frame->body.size();
    edge.exposed = frame->exposed;
    length = std::min(length, edge.operand_bytes - edge.operand_bytes_used);
  }
  return length;
}

[[gnu::flatten]] void Exchange::reduce(const Reducer& reducer) {
  const size_t length = collect_operands();
  if (length == 0) return;
  moved_ = true;
  std::byte* const reply = room_for_reply(length);
  reduce_own(*plan_, reducer, operands_, length, reply, workspace_);
  each_peer([&](Edge& edge, Link& link) {
    if (!edge.contributes) return;
    revoked_ |= edge.exposed && link.shared_memory()->revoked(Lane::kCollective);
    edge.operand_bytes_used += length;
    if (edge.operand_bytes_used < edge.operand_bytes) return;
    edge.operand_bytes_used = 0;
    if (reply == nullptr) return link.pop(Lane::kCollective);
    edge.data.skip(length);
    link.shared_memory()->send_back(Lane::kCollective, Head{kData});
  });
}

// Between two ranks, the peer's frame of operands may be overwritten with the result and sent back.
// Gives that frame's body, or null.
std::byte* Exchange::room_for_reply(size_t length) {
  if (plan_->edges.size() != 2 || plan_->result_overwrites_operands) return nullptr;
  const Edge& edge = plan_->edges[1 - plan_->self];
  SharedMemory* const shared = links_[edge.peer]->shared_memory();
  const bool fits = edge.fingerprint_sent && edge.data.remaining() == plan_->result.remaining() &&
                    edge.operand_bytes == length;
  return fits && shared != nullptr ? shared->reusable_body(Lane::kCollective) : nullptr;
}

bool Exchange::finished() {
  bool finished = plan_->result.remaining() == 0;
  each_peer([&](const Edge& edge, const Link& link) {
    finished =
        finished && edge.fingerprint_sent &&
        edge.operands.remaining() + edge.data.remaining() + edge.destination.remaining() == 0 &&
        link.flushed(Lane::kCollective);
  });
  return finished;
}

void Exchange::add_awaited(std::vector<int>& peers) const {
  const bool needs_operands = plan_->reducer && plan_->result.remaining() > 0;
  for (const Edge& edge : plan_->edges) {
    const bool owes = !edge.fingerprint_received || (needs_operands && edge.contributes);
    if (links_[edge.peer] && (owes || edge.destination.remaining() > 0)) peers.push_back(edge.peer);
  }
}

}  // namespace pgsdk
