#include "core/p2p/p2p_engine.h"

#include <algorithm>

#include "core/common/limits.h"
#include "core/common/text.h"
#include "core/transport/chunks.h"

namespace pgsdk {
namespace {

// Set by `python -m pgsdk bench --ops sendrecv`.
constexpr size_t kMaxEagerBytes = 32 * kKiB;
constexpr size_t kMaxWindow = 512 * kKiB;
// This bounds how long other messages, such as the answer to a query, wait behind a send's
// zero-copy reads.
constexpr size_t kMaxExposedAtOnce = 8 * kMiB;
// What keeping an eager send costs beyond its bytes.
constexpr size_t kEagerOverhead = 256;
// How many peers at a time a rank borrows memory for, to take large chunks over TCP.
constexpr ptrdiff_t kMaxBulkSenders = 4;
// The index of a recv that this class makes itself, to keep a message that was put back.
constexpr size_t kNotPending = SIZE_MAX;

Failure peer_left(int peer, const Transfer& transfer) {
  return {Cause::kPeer,
          name_rank(peer) + " closed the group, so " + transfer.describe() + " cannot finish.",
          {peer}};
}

}  // namespace

P2PEngine::P2PEngine(int rank, const Links& links, Workspace& workspace, MessageQueue& messages,
                     Operations& ended)
    : rank_(rank),
      links_(links),
      workspace_(workspace),
      messages_(messages),
      ended_(ended),
      window_(std::min(kMaxWindow, share_per_peer(kEagerBudget, static_cast<int>(links.size())))),
      peers_(links.size()) {
  for (Peer& peer : peers_) peer.credit = window_;
}

void P2PEngine::add(Pointer transfer) {
  transfer->pending_index = pending_.size();
  pending_.push_back(std::move(transfer));
}

void P2PEngine::begin(Transfer& transfer) {
  if (transfer.peer != kAnyPeer) links_[transfer.peer]->need();
  if (transfer.before || !transfer.is_free_to_start() ||
      (holds_any_back() && held_back_.contains(queue_of(transfer)))) {
    return held_back_[queue_of(transfer)].push_back(&transfer);
  }
  start(transfer);
}

P2PEngine::Queue P2PEngine::queue_of(const Transfer& transfer) {
  const bool sending = transfer.type == Operation::Type::kSend;
  return {transfer.type, transfer.tag, sending ? transfer.peer : kAnyPeer};
}

void P2PEngine::start(Transfer& transfer) {
  transfer.type == Operation::Type::kSend ? send(transfer) : recv(transfer);
}

// Does a chunk of the transfer's local copies. Returns false once none is left.
bool P2PEngine::prepare_some(Transfer& transfer) {
  if (transfer.prepare_some() && !transfer.before->finished()) return true;
  if (transfer.copied_aside) transfer.use->release();
  return false;
}

bool P2PEngine::start_held_back() {
  bool moved = false;
  for (auto queue = held_back_.begin(); queue != held_back_.end();) {
    std::list<Transfer*>& transfers = queue->second;
    if (Transfer& first = *transfers.front(); first.is_free_to_start()) {
      moved = true;
      if (prepare_some(first)) break;
      transfers.pop_front();
      start(first);
    }
    queue = transfers.empty() ? held_back_.erase(queue) : std::next(queue);
  }
  return moved;
}

// An accepted send ends with no further call by its peer, so it needs no copy.
void P2PEngine::copy_aside(Transfer& send) {
  if (send.accepted || send.copied_aside) return;
  if (!send.before) send.before = std::make_unique<LocalWork>();
  std::list<Transfer*> offered(send.offered ? 1 : 0, &send);
  send.cursor = send.before->add_copy_of(send.cursor);
  send.copied_aside = true;
  copying_.splice(copying_.end(), offered);
}

void P2PEngine::send(Transfer& send) {
  Peer& peer = peers_[send.peer];
  Link& link = *links_[send.peer];
  const Array& array = send.array;
  if (peer.left) throw peer_left(send.peer, send);
  if (!send.object &&
      (peer.layout_sent.dtype != array.dtype.name || peer.layout_sent.shape != array.shape)) {
    peer.layout_sent = {std::string(array.dtype.name), array.shape.to_vector()};
    messages_.post(send.peer, head_of(MessageKind::kLayout),
                   MessageWriter().text(array.dtype.name).numbers(peer.layout_sent.shape).take());
  }
  const size_t bytes = send.cursor.remaining();
  const size_t cost = bytes + kEagerOverhead;
  if (bytes > std::min(kMaxEagerBytes, link.max_body()) || cost > peer.credit || peer.leaving ||
      link.ended(Lane::kMessage)) {
    send.concurrent = pending_.size() > 1;
    send.offered = true;
    peer.offered.emplace(peer.next_id, &send);
    messages_.post(send.peer, head_of(MessageKind::kOffer, peer.next_id++, send.tag));
    return;
  }
  peer.credit -= cost;
  const Head head = head_of(MessageKind::kEager, 0, send.tag);
  const Bytes body = send.cursor.read(bytes, workspace_.scratch());
  if (messages_.clear_for(send.peer, body.size())) {
    link.send(Lane::kMessage, head, body);
  } else {
    messages_.post(send.peer, head, {reinterpret_cast<const char*>(body.data()), body.size()});
  }
  end(send);
}

void P2PEngine::recv(Transfer& recv) {
  const std::optional<Arrival> arrival = arrivals_.take(recv.tag, recv.peer);
  if (!arrival) {
    recv.queue_position = recvs_.push_back(recv.tag, recv.peer, &recv);
    return check_can_arrive(recv);
  }
  if (arrival->put_back) return resume(recv, *arrival);
  match(recv, arrival->peer, arrival->layout.get(), arrival->offer, arrival->body);
}

void P2PEngine::receive(int peer, const Frame& frame) {
  Peer& state = peers_[peer];
  const uint64_t first = frame.head.first;
  // NOLINTNEXTLINE(*EnumCastOutOfRange): the engine has checked it
  switch (static_cast<MessageKind>(frame.head.kind)) {
    case MessageKind::kLayout: {
      MessageReader reader(peer, frame.body);
      std::string dtype = printable(reader.text().substr(0, kCacheLine));
      state.layout_heard = std::make_shared<const Layout>(
          Layout{std::move(dtype), reader.numbers<int64_t>(kMaxDimensions, INT64_MAX)});
      return;
    }
    case MessageKind::kEager:
      state.held += frame.body.size() + kEagerOverhead;
      if (state.held > window_) throw oversized_frame(peer, state.held, window_);
      return arrive(peer, frame, std::nullopt);
    case MessageKind::kOffer:
      if (++state.offers_held > kMaxPendingOperations) {
        throw ProtocolError(peer, "more than " + std::to_string(kMaxPendingOperations) + " sends");
      }
      return arrive(peer, frame, first);
    case MessageKind::kAccept:
      state.sending.emplace_back(first, &take_offered(peer, first));
      state.sending.back().second->accepted = true;
      state.sending.back().second->in_bulk = frame.head.second != 0;
      ++sending_;
      // Exposing our own data first lets the peer read it while this rank reads the peer's.
      advance();
      return;
    case MessageKind::kDecline:
      throw peer_left(peer, take_offered(peer, first));
    case MessageKind::kChunk:
      return receive_chunk(peer, frame);
    default:
      state.credit = std::min(window_, state.credit + first);
  }
}

void P2PEngine::arrive(int peer, const Frame& frame, std::optional<uint64_t> offer) {
  const std::shared_ptr<const Layout>& layout = peers_[peer].layout_heard;
  if (!layout && frame.head.tag >= 0) throw ProtocolError(peer, "a send with no layout");
  if (const std::optional<Transfer*> recv = recvs_.take(frame.head.tag, peer)) {
    return match(**recv, peer, layout.get(), offer, frame.body);
  }
  if (offer && leaving_ && !Transfer::is_hop(frame.head.tag)) {
    return messages_.post(peer, head_of(MessageKind::kDecline, *offer));
  }
  Arrival arrival{peer, layout, offer, {}};
  if (!offer) arrival.body.assign(frame.body.begin(), frame.body.end());
  arrivals_.push_back(frame.head.tag, peer, std::move(arrival));
}

void P2PEngine::check_layout(const Transfer& recv, const Layout& layout) const {
  const bool same_dtype = layout.dtype == recv.array.dtype.name;
  if (!same_dtype ||
      (layout.shape != recv.array.shape && squeezed(layout.shape) != squeezed(recv.array.shape))) {
    throw Failure(Cause::kMismatch,
                  std::string("a send and its recv have different ") +
                      (same_dtype ? "shapes" : "dtypes") + ".\n  " + name_rank(recv.peer) +
                      ": send(" + layout.dtype + format_shape(layout.shape) +
                      ", dst=" + std::to_string(rank_) + ", tag=" + std::to_string(recv.tag) +
                      ")\n  " + name_rank(rank_) + ": " + recv.describe() +
                      "\nBoth must pass the same dtype and shape. No tensor was changed.",
                  {std::min(rank_, recv.peer), std::max(rank_, recv.peer)});
  }
}

void P2PEngine::match(Transfer& recv, int source, const Layout* layout,
                      std::optional<uint64_t> offer, Bytes body) {
  recv.peer = source;
  Peer& peer = peers_[recv.peer];
  if (!recv.object) check_layout(recv, *layout);
  if (offer) {
    if (peer.left) throw peer_left(recv.peer, recv);
    --peer.offers_held;
    recv.offer = *offer;
    peer.receiving.emplace(*offer, &recv);
    accepts_.emplace_back(recv.peer, *offer);
    return;
  }
  if ((!recv.object && body.size() != recv.array.bytes) || !recv.take(body)) {
    throw ProtocolError(recv.peer, "a send of the wrong size");
  }
  peer.released += body.size() + kEagerOverhead;
  if (peer.released >= window_ / 4) {
    peer.held -= peer.released;
    messages_.post(recv.peer, head_of(MessageKind::kCredit, std::exchange(peer.released, 0)));
  }
  end(recv);
}

Transfer& P2PEngine::take_offered(int peer, uint64_t id) {
  const auto node = peers_[peer].offered.extract(id);
  if (!node) throw ProtocolError(peer, "an answer to no offer");
  return *node.mapped();
}

void P2PEngine::receive_chunk(int peer, const Frame& frame) {
  auto& receiving = peers_[peer].receiving;
  const auto found = receiving.find(frame.head.first);
  if (found == receiving.end()) throw ProtocolError(peer, "data that no recv has accepted");
  Transfer& recv = *found->second;
  if (recv.object) {
    if (frame.exposed) throw ProtocolError(peer, "exposed memory in place of an object");
    if (!recv.take(frame.body)) return;
  } else {
    Link& link = *links_[peer];
    const Target target = target_of(recv.array.bytes, 2);
    recv.revoked = recv.revoked ||
                   !take_chunk(link, Lane::kMessage, peer, frame, recv.cursor, target, workspace_);
    if (recv.revoked || recv.cursor.remaining() > 0) return;
  }
  receiving.erase(found);
  if (recv.pending_index != kNotPending) end(recv);
}

void P2PEngine::send_accepts() {
  const auto sends_to_us = [](const Peer& peer) { return !peer.receiving.empty(); };
  const bool has_room = std::ranges::count_if(peers_, sends_to_us) <= kMaxBulkSenders;
  for (const auto& [peer, offer] : accepts_) {
    Head head = head_of(MessageKind::kAccept, offer);
    head.second = has_room || links_[peer]->shared_memory() != nullptr ? 1 : 0;
    messages_.post(peer, head);
  }
  accepts_.clear();
}

bool P2PEngine::send_some(Transfer& send, uint64_t id, size_t busy) {
  Link& link = *links_[send.peer];
  const size_t frame_bytes = send.array.region != nullptr ? kMaxChunk : kMaxFetch;
  const auto may_expose_more = [&] {
    return link.shared_memory()->unread(Lane::kMessage) * frame_bytes < kMaxExposedAtOnce;
  };
  if (!messages_.clear_for(send.peer, 0) || (send.exposed && !may_expose_more())) return false;
  // If nothing else is pending, a plain copy is faster, as both ranks' cores then share the work.
  const bool fetched =
      send.array.bytes >= kMinFetchedBytes && (send.concurrent || pending_.size() > 1);
  const Exposure exposure = fetched ? Exposure::kFromAnywhere : Exposure::kFromRegions;
  const auto next = [&] {
    const size_t available =
        std::min(send.cursor.remaining(), send.in_bulk ? SIZE_MAX : link.max_body());
    return send_chunk(link, Lane::kMessage, head_of(MessageKind::kChunk, id), send.cursor,
                      available, send.object ? Exposure::kNever : exposure, busy, workspace_);
  };
  const Sent first = next();
  send.exposed |= first == Sent::kExposed;
  // Exposing a chunk takes no time, so other peers need no turn between two of them.
  Sent sent = first;
  while (sent == Sent::kExposed && send.cursor.remaining() > 0 && may_expose_more()) sent = next();
  return first != Sent::kNothing;
}

bool P2PEngine::advance() {
  bool moved = holds_any_back() && start_held_back();
  if (!copying_.empty()) {
    if (!prepare_some(*copying_.front())) copying_.pop_front();
    moved = true;
  }
  if (!accepts_.empty()) {
    send_accepts();
    moved = true;
  }
  return (sending_ > 0 && send_chunks()) || moved;
}

bool P2PEngine::send_chunks() {
  workspace_.outbox(Lane::kMessage).start_pass();
  const size_t busy =
      std::ranges::count_if(peers_, [](const Peer& peer) { return !peer.sending.empty(); });
  bool moved = false;
  for (int peer = 0; sending_ > 0 && peer < static_cast<int>(peers_.size()); ++peer) {
    auto& sending = peers_[peer].sending;
    if (sending.empty()) continue;
    const auto [id, send] = sending.front();
    if (send->before && !send->before->finished()) continue;
    if (!send->exposed || send->cursor.remaining() > 0) {
      if (!send_some(*send, id, busy)) continue;
      moved = true;
    }
    if (send->cursor.remaining() > 0 || (send->exposed && !links_[peer]->flushed(Lane::kMessage)))
      continue;
    moved = true;
    sending.pop_front();
    --sending_;
    end(*send);
  }
  return moved;
}

bool P2PEngine::withdraw(Transfer& recv, const SharedFailure& failure) {
  if (recv.type != Operation::Type::kRecv) return false;
  if (!recvs_.erase(recv.tag, recv.peer, recv.queue_position)) {
    const auto queue = held_back_.find(queue_of(recv));
    if (queue == held_back_.end()) return false;
    const auto found = std::ranges::find(queue->second, &recv);
    if (found == queue->second.end()) return false;
    queue->second.erase(found);
    if (queue->second.empty()) held_back_.erase(queue);
  }
  end(recv, failure);
  return true;
}

void P2PEngine::put_back(Transfer& recv, const SharedFailure& failure) {
  const Membership membership{rank_, static_cast<int>(peers_.size())};
  Arrival arrival{recv.peer, nullptr, std::nullopt, {}};
  if (recv.object) {
    arrival.put_back =
        std::make_shared<Transfer>(recv.type, membership, recv.object, recv.peer, recv.tag);
  } else {
    auto memory = std::make_unique<LocalWork>();
    const Array& array = memory->allocate(recv.array.dtype, recv.array.shape);
    arrival.put_back =
        std::make_shared<Transfer>(recv.type, membership, array, recv.peer, recv.tag);
    arrival.put_back->before = std::move(memory);
    arrival.layout = std::make_shared<const Layout>(
        Layout{std::string(array.dtype.name), array.shape.to_vector()});
  }
  Transfer& keeper = *arrival.put_back;
  keeper.pending_index = kNotPending;
  keeper.take_over(recv);
  if (!recv.done()) {
    peers_[recv.peer].receiving.at(recv.offer) = &keeper;
    end(recv, failure);
  }
  const std::optional<Transfer*> next = recvs_.take(keeper.tag, keeper.peer);
  next ? resume(**next, arrival)
       : arrivals_.push_front(keeper.tag, keeper.peer, std::move(arrival));
}

void P2PEngine::resume(Transfer& recv, const Arrival& arrival) {
  recv.peer = arrival.peer;
  if (!recv.object) check_layout(recv, *arrival.layout);
  recv.take_over(*arrival.put_back);
  Peer& peer = peers_[recv.peer];
  const auto under_way = peer.receiving.find(recv.offer);
  if (under_way == peer.receiving.end() || under_way->second != arrival.put_back.get()) {
    return end(recv);
  }
  under_way->second = &recv;
  if (peer.left) throw peer_left(recv.peer, recv);
}

void P2PEngine::fail_all(const SharedFailure& failure) noexcept {
  recvs_.clear();
  arrivals_.clear();
  held_back_.clear();
  copying_.clear();
  accepts_.clear();
  for (Peer& peer : peers_) peer = {};
  sending_ = 0;
  while (!pending_.empty()) end(*pending_.back(), failure);
}

void P2PEngine::leave() {
  leaving_ = true;
  arrivals_.each([&](int32_t tag, const Arrival& arrival) {
    if (Transfer::is_hop(tag) || !arrival.offer) return;
    messages_.post(arrival.peer, head_of(MessageKind::kDecline, *arrival.offer));
  });
}

void P2PEngine::peer_is_leaving(int peer) {
  if (!std::exchange(peers_[peer].leaving, true)) ++peers_leaving_;
  recvs_.each([&](int32_t, const Transfer* recv) { check_can_arrive(*recv); });
}

void P2PEngine::peer_has_left(int peer) {
  peers_[peer].left = true;
  for (const Pointer& transfer : pending_) {
    if (transfer->peer == peer) throw peer_left(peer, *transfer);
  }
}

void P2PEngine::check_can_arrive(const Transfer& recv) const {
  if (Transfer::is_hop(recv.tag)) {
    if (peers_[recv.peer].left) throw peer_left(recv.peer, recv);
  } else if (recv.peer != Transfer::kAnyPeer) {
    if (peers_[recv.peer].leaving) throw peer_left(recv.peer, recv);
  } else if (peers_leaving_ + 1 == peers_.size()) {
    throw peer_left(rank_ == 0 ? 1 : 0, recv);
  }
}

void P2PEngine::end(Transfer& transfer, SharedFailure failure) noexcept {
  transfer.end(std::move(failure));
  pending_.back()->pending_index = transfer.pending_index;
  pending_.back().swap(pending_[transfer.pending_index]);
  Pointer owner = std::move(pending_.back());
  pending_.pop_back();
  if (!Transfer::is_hop(transfer.tag)) ended_.push_back(std::move(owner));
}

}  // namespace pgsdk
