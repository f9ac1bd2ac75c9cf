#include "core/collectives/exchange.h"

#include <algorithm>

#include "core/memory/copy.h"
#include "core/transport/chunks.h"

namespace pgsdk {
namespace {

// From this size on, data is received straight into the output.
// Set by `python -m pgsdk bench --ops allreduce`.
constexpr size_t kMinDirectReceive = 32 * kKiB;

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
  size_t written = plan.result.remaining();
  each_peer([&](Edge& edge, Link&) {
    fingerprints_missing_ += edge.fingerprint_received ? 0 : 1;
    const size_t bytes = edge.data.remaining();
    edge.fetches = !plan.reducer && bytes >= kMinFetchedBytes && bytes <= kMaxFetchedPiece &&
                   edge.destination.remaining() >= bytes / 2 && !shares_core();
    written += edge.destination.remaining();
  });
  // A reduction has just read what it writes, so that is in the cache.
  cold_ = !plan.reducer && written >= kMinColdBytes;
  mismatch_ = revoked_ = false;
}

// On a shared core a zero-copy read is slow, as its sender must run again to see it end.
bool Exchange::shares_core() {
  bool shares = false;
  each_peer(
      [&](Edge&, const Link& link) { shares |= link.core_sharing() == CoreSharing::kSameCore; });
  return shares;
}

Progress Exchange::step() {
  if (revoked_) return Progress::kBlocked;
  moved_ = fetched_ = false;
  each_peer([&](Edge& edge, Link& link) { send(edge, link); });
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
    each_peer([&](Edge& edge, Link& link) { receive_data(edge, link); });
    if (plan_->result.remaining() > 0) plan_->reducer ? reduce(*plan_->reducer) : copy_own();
    if (!revoked_ && finished()) return Progress::kDone;
  }
  return moved_ ? Progress::kMoved : Progress::kBlocked;
}

void Exchange::send(Edge& edge, Link& link) {
  const size_t unreduced = plan_->reducer ? plan_->result.remaining() : 0;
  if (edge.data.remaining() > unreduced &&
      !send_some(kData, edge.data, edge.data.remaining() - unreduced, edge, link)) {
    return;
  }
  if (edge.operands.remaining() > 0 || !edge.fingerprint_sent) {
    send_some(kOperands, edge.operands, edge.operands.remaining(), edge, link);
  }
}

bool Exchange::send_some(uint32_t kind, Cursor& source, size_t available, Edge& edge, Link& link) {
  const Head head{kind, edge.fingerprint_sent ? 0 : kHasFingerprint, fingerprint_.digest,
                  fingerprint_.balance};
  Exposure exposure =
      kind == kData && edge.fetches ? Exposure::kFromAnywhere : Exposure::kFromRegions;
  if (plan_->result_overwrites_operands) exposure = Exposure::kNever;
  const Sent sent =
      send_chunk(link, Lane::kCollective, head, source, available, exposure, scratch_);
  if (sent == Sent::kNothing) return false;
  edge.fingerprint_sent = moved_ = true;
  return true;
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
  revoked_ |=
      !take_chunk(link, Lane::kCollective, edge.peer, *frame, edge.destination, cold_, scratch_);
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

// Points `operands_` at each contributing peer's next bytes, and returns how many all of them have.
size_t Exchange::collect_operands() {
  const size_t remaining = plan_->result.remaining();
  size_t length = std::min(remaining, kMaxChunk);
  operands_.clear();
  for (Edge& edge : plan_->edges) {
    if (&edge == &plan_->edges[plan_->self]) {
      own_operand_ = operands_.size();
      operands_.push_back(nullptr);
      continue;
    }
    if (plan_->result_overwrites_operands && edge.operands.remaining() > 0) {
      length = std::min(length, remaining - edge.operands.remaining());
    }
    if (!edge.contributes) continue;
    // Every link is peeked at, because a link wakes a sleeping thread only for what it was asked.
    Link& link = *links_[edge.peer];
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
  const bool replying = !plan_->result_overwrites_operands && can_reply_in_place(length);
  // It goes piece by piece, so that fused tensors need no packing.
  for (size_t at = 0; at < length;) {
    const size_t run = std::min(plan_->own.run(), plan_->result.run());
    const size_t piece = run > 0 ? std::min(run, length - at) : length - at;
    operands_[own_operand_] = plan_->own.read(piece, scratch_).data();
    plan_->result.fill(piece, scratch_ + kMaxChunk, [&](std::byte* out) {
      reducer(out, operands_, piece);
      if (!replying) return;
      each_peer([&](const Edge& edge, Link&) { copy_chunk(edge.reply + at, out, piece); });
    });
    for (const std::byte*& operand : operands_) operand += piece;
    at += piece;
  }
  each_peer([&](Edge& edge, Link& link) {
    if (!edge.contributes) return;
    revoked_ |= edge.exposed && link.shared_memory()->revoked(Lane::kCollective);
    edge.operand_bytes_used += length;
    if (edge.operand_bytes_used < edge.operand_bytes) return;
    edge.operand_bytes_used = 0;
    if (!replying) return link.pop(Lane::kCollective);
    edge.data.skip(length);
    link.shared_memory()->send_back(Lane::kCollective, Head{kData});
  });
}

// Whether each peer's frame of operands can be overwritten with the result, and sent back.
bool Exchange::can_reply_in_place(size_t length) {
  bool possible = plan_->edges.size() > 1;
  each_peer([&](Edge& edge, Link& link) {
    possible = possible && edge.fingerprint_sent &&
               edge.data.remaining() == plan_->result.remaining() && edge.operand_bytes == length &&
               link.shared_memory() != nullptr &&
               (edge.reply = link.shared_memory()->reusable_body(Lane::kCollective)) != nullptr;
  });
  return possible;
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
