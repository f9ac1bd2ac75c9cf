#include "core/collectives/host_exchange.h"

#include <algorithm>

#include "core/collectives/local_steps.h"
#include "core/transport/chunks.h"

namespace pgsdk {
namespace {

constexpr size_t kOperandSlot = 0;
constexpr size_t kDataSlot = 1;

// These are set by `python -m pgsdk bench --ranks 8,16,32`.
// Each member gets this much of a slot of operands, within limits. Less needs more supersteps, and
// more pushes the others' slots out of the cache.
constexpr size_t kBytesForAMember = 32 * kKiB;
constexpr size_t kMaxSlotBytes = kMiB;
// Pieces of up to this size need so few supersteps that they are staged however uneven they are.
constexpr size_t kMaxStagedPiece = 128 * kKiB;
// Data that all members read stays in a core's cache if they stage no more than this between them.
constexpr size_t kSharedDataBytes = kMiB;

size_t slot_bytes_for(size_t members, bool single_host) {
  return single_host ? std::clamp(members * kBytesForAMember, kMaxChunk, kMaxSlotBytes) : kMaxChunk;
}

}  // namespace

HostExchange::HostExchange(const std::vector<int>& team, size_t self, bool single_host,
                           const Links& links, Workspace& workspace)
    : segment_(team, self, slot_bytes_for(team.size(), single_host), links),
      workspace_(workspace) {}

bool HostExchange::takes(const Plan& plan) const {
  return segment_.state() != HostSegment::State::kUnavailable &&
         std::ranges::equal(plan.edges, segment_.team(), {}, &Edge::peer);
}

void HostExchange::start(Plan& plan, Fingerprint fingerprint) {
  plan_ = &plan;
  fingerprint_ = fingerprint;
  phase_ = Phase::kStarting;
  // A window of a reduction is written so soon after it is read that some cache still has it.
  target_ = std::min(target_of(plan), plan.reducer ? Target::kCold : Target::kStreamed);
  declines_ = prefers_links(&Edge::operands) || prefers_links(&Edge::data);
  whole_ = plan.sliced;
  windowed_ = 0;
  if (whole_.remaining() <= segment_.slot_bytes()) whole_ = {};
  if (whole_.remaining() > 0) next_window();
}

// Links save a copy of what lies in a region, and of large data that differs from peer to peer.
// Uneven operands would fill only a little of the slots in each superstep.
bool HostExchange::prefers_links(Cursor Edge::* source) const {
  const auto bytes_of = [&](const Edge& edge) { return (edge.*source).remaining(); };
  const Cursor& longest = *std::ranges::max_element(plan_->edges, {}, bytes_of).*source;
  if (longest.remaining() < kMinExposedBytes) return false;
  if (longest.region() != nullptr) return true;
  if (longest.remaining() <= kMaxStagedPiece || lay_out(source).stride == 0) return false;
  const auto is_short = [&](const Edge& edge) {
    return &edge != &plan_->edges[plan_->self] && bytes_of(edge) < longest.remaining() / 2;
  };
  return source == &Edge::data || std::ranges::any_of(plan_->edges, is_short);
}

// A large allreduce goes through its data from front to back, which is a third faster than a little
// of each rank's slice at a time. Which rank sums an element makes no difference to its bits.
void HostExchange::next_window() {
  const size_t length = round_down(segment_.slot_bytes(), kCacheLine * plan_->edges.size());
  plan_->allreduce_in_slices(whole_.slice(windowed_, length));
  windowed_ += length;
}

Progress HostExchange::decline() {
  if (whole_.remaining() > 0) plan_->allreduce_in_slices(whole_);
  return Progress::kDeclined;
}

Progress HostExchange::step() {
  using enum Progress;
  if (segment_.state() == HostSegment::State::kUnavailable) return decline();
  if (segment_.state() == HostSegment::State::kClosed) {
    return segment_.open_some() ? kMoved : kBlocked;
  }
  const bool starting = phase_ == Phase::kStarting;
  if (starting) post();
  if (phase_ != Phase::kOwnCopy) {
    const bool all_posted = segment_.collect();
    const bool first = phase_ == Phase::kFirstPosted;
    if (first && calls_differ(all_posted)) return kMismatch;
    if (!all_posted) return starting ? kMoved : kBlocked;
    if (first && std::ranges::any_of(segment_.headers(), &HostSegment::Header::declines)) {
      return decline();
    }
    if (read()) return post(), kMoved;
    if (windowed_ < whole_.remaining()) return next_window(), post(), kMoved;
    phase_ = Phase::kOwnCopy;
  }
  copy_own(*plan_, kMaxChunk, target_, workspace_);
  return plan_->result.remaining() > 0 ? kMoved : kDone;
}

// ---- Writing

void HostExchange::post() {
  const Layout operands = lay_out(&Edge::operands);
  const Layout data = lay_out(&Edge::data);
  if (!declines_) {
    stage(&Edge::operands, operands, segment_.slot(kOperandSlot, operands));
    stage(&Edge::data, data, segment_.slot(kDataSlot, data));
  }
  segment_.post({fingerprint_.digest, fingerprint_.balance, {operands, data}, declines_});
  phase_ = phase_ == Phase::kStarting ? Phase::kFirstPosted : Phase::kPosted;
}

// Bytes that are the same for all their readers get the whole slot, and a stride of zero.
HostExchange::Layout HostExchange::lay_out(Cursor Edge::* source) const {
  const Cursor* sample = nullptr;
  bool same = true;
  size_t longest = 0;
  size_t senders = 1;
  for (const Edge& edge : plan_->edges) {
    senders += edge.destination.remaining() > 0 ? 1 : 0;
    if ((edge.*source).remaining() == 0) continue;
    same = same && (sample == nullptr || edge.*source == *sample);
    sample = &(edge.*source);
    longest = std::max(longest, sample->remaining());
  }
  if (longest == 0) return {};
  const size_t parts = same ? 1 : plan_->edges.size();
  size_t limit = chunk_limit(segment_.slot_bytes(), parts);
  if (source == &Edge::data) {
    limit = same ? chunk_limit(kSharedDataBytes, senders) : chunk_limit(kMaxChunk, parts);
  }
  // The data of a reduction is its result, which can be sent only as far as it has been made.
  if (source == &Edge::data && plan_->reducer) {
    limit = std::min(limit, longest - std::min(longest, plan_->result.remaining()));
  }
  const size_t stride = same ? 0 : std::min(limit, round_up(longest, kCacheLine));
  return {longest, static_cast<uint32_t>(limit), static_cast<uint32_t>(stride)};
}

// The cursors move on only once all members have posted, as one of them may decline.
void HostExchange::stage(Cursor Edge::* source, const Layout& layout, std::byte* slot) {
  const auto has_bytes = [&](const Edge& edge) { return (edge.*source).remaining() > 0; };
  std::span<const Edge> edges = plan_->edges;
  if (layout.limit == 0) return;
  if (layout.stride == 0) edges = {&*std::ranges::find_if(edges, has_bytes), 1};
  const size_t width = std::min<size_t>(layout.limit, round_up(layout.longest, kCacheLine));
  // The slots of a large team may not all fit the cache.
  const bool overflows = target_of(edges.size() * width, plan_->edges.size()) == Target::kStreamed;
  const Target target = overflows ? Target::kStreamed : std::min(target_, Target::kCold);
  workspace_.pool.for_each_row(edges.size(), width, [&](size_t row, size_t offset, size_t length) {
    Cursor part = (edges[row].*source).slice(offset, std::min(length, layout.limit - offset));
    if (part.remaining() == 0) return;
    std::byte* const to = slot + (row * layout.stride) + offset;
    const Bytes bytes = part.read(part.remaining(), to);
    if (bytes.data() != to) copy_chunk(to, bytes.data(), bytes.size(), target);
  });
}

// ---- Reading

bool HostExchange::calls_differ(bool all_posted) const {
  const std::span<const HostSegment::Header> headers = segment_.headers();
  uint64_t differing = 0;  // A bit for each member.
  uint64_t balance = 0;
  for (size_t member = 0; member < headers.size(); ++member) {
    differing |= uint64_t{headers[member].digest != fingerprint_.digest} << member;
    balance += headers[member].balance;
  }
  for (const size_t member : segment_.missing()) differing &= ~(uint64_t{1} << member);
  return differing != 0 || (all_posted && plan_->knows_total_balance && balance != 0);
}

// Returns true if any member has more to send.
bool HostExchange::read() {
  const std::span<const HostSegment::Header> headers = segment_.headers();
  // A sum needs as much of each operand, so all go on by the least that any member has staged.
  size_t reduced = segment_.slot_bytes();
  size_t longest_operand = 0;
  bool more = false;
  for (const HostSegment::Header& header : headers) {
    const Layout& operands = header.slots[kOperandSlot];
    if (operands.longest > 0) reduced = std::min<size_t>(reduced, operands.limit);
    longest_operand = std::max(longest_operand, operands.longest);
    more |= header.slots[kDataSlot].longest > header.slots[kDataSlot].limit;
  }
  more |= longest_operand > reduced;

  receive(more);
  const size_t sent = headers[plan_->self].slots[kDataSlot].limit;
  for (Edge& edge : plan_->edges) {
    edge.operands.skip(std::min(edge.operands.remaining(), reduced));
    edge.data.skip(std::min(edge.data.remaining(), sent));
  }
  if (plan_->result.remaining() == 0) return more;
  if (plan_->reducer) {
    reduce(*plan_->reducer,
           more ? std::min(plan_->result.remaining(), reduced) : plan_->result.remaining());
  } else {
    copy_own(*plan_, sent, target_, workspace_);
  }
  return more;
}

void HostExchange::receive(bool more) {
  size_t width = 0;
  arrivals_.clear();
  for (size_t member = 0; member < plan_->edges.size(); ++member) {
    Edge& edge = plan_->edges[member];
    const size_t left = edge.destination.remaining();
    const size_t limit = segment_.headers()[member].slots[kDataSlot].limit;
    const size_t length = more ? std::min(left, limit) : left;
    if (length == 0) continue;
    check_chunk(edge.peer, length, left);
    arrivals_.push_back(
        {segment_.part(member, kDataSlot, length), edge.destination.slice(0, length)});
    edge.destination.skip(length);
    width = std::max(width, round_up(length, kCacheLine));
  }
  workspace_.pool.for_each_row(
      arrivals_.size(), width, [&](size_t row, size_t offset, size_t length) {
        Cursor part = arrivals_[row].destination.slice(offset, length);
        if (part.remaining() == 0) return;
        const Bytes bytes{arrivals_[row].bytes + offset, part.remaining()};
        std::byte* const out = part.direct(bytes.size());
        out != nullptr ? copy_chunk(out, bytes.data(), bytes.size(), target_) : part.write(bytes);
      });
}

void HostExchange::reduce(const Reducer& reducer, size_t length) {
  operands_.clear();
  for (size_t member = 0; member < plan_->edges.size(); ++member) {
    const Edge& edge = plan_->edges[member];
    if (member == plan_->self) {
      operands_.push_back(nullptr);
    } else if (edge.contributes) {
      check_chunk(edge.peer, length, plan_->result.remaining());
      operands_.push_back(segment_.part(member, kOperandSlot, length));
    }
  }
  reduce_own(*plan_, reducer, operands_, length, nullptr, workspace_);
}

}  // namespace pgsdk
