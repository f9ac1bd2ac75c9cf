#include "core/transport/tcp/tcp_transport.h"

#include <array>
#include <utility>

#include "core/common/limits.h"
#include "core/transport/tcp/frame_socket.h"

namespace pgsdk {
namespace {

// A lane's sockets, one for each stream. Frames take them in turn, which keeps the frames in order
// while the kernel moves several at once.
struct StripedLane {
  FrameSocket& out() { return sockets[sent % sockets.size()]; }
  FrameSocket& in() { return sockets[taken % sockets.size()]; }
  // Once the next frame cannot come, the later ones are of no use.
  bool ended() const { return sockets[taken % sockets.size()].ended(); }
  bool flushed() const { return std::ranges::all_of(sockets, &FrameSocket::flushed); }
  void stop_sending() { std::ranges::for_each(sockets, &FrameSocket::stop_sending); }

  std::vector<FrameSocket> sockets;
  size_t sent = 0;
  size_t taken = 0;
};

class TcpTransport final : public Transport {
 public:
  TcpTransport(int peer, int size, std::vector<Descriptor> sockets)
      : Transport(peer, tcp_max_body(size), tcp_max_bulk(sockets.size() / kLaneCount)) {
    const size_t buffered = max_body * kLaneCount / sockets.size();
    for (size_t index = 0; index < sockets.size(); ++index) {
      lanes_[index % kLaneCount].sockets.emplace_back(std::move(sockets[index]), buffered,
                                                      max_bulk);
    }
  }

  bool can_send(Lane lane, size_t /*body_size*/) override { return of(lane).out().flushed(); }
  void send(Lane lane, const Head& head, Bytes body) override {
    of(lane).out().send(head, body);
    ++of(lane).sent;
  }
  std::optional<Frame> peek(Lane lane) override { return of(lane).in().peek(peer); }
  void receive_into(Lane lane, uint32_t kind, std::span<std::byte> target) override {
    of(lane).in().receive_into(kind, target);
  }
  void revoke() override {
    for (StripedLane& lane : lanes_) lane.in().forget_target();
  }
  void pop(Lane lane) override {
    of(lane).in().pop();
    ++of(lane).taken;
  }
  bool flushed(Lane lane) const override { return of(lane).flushed(); }
  bool ended(Lane lane) const override { return of(lane).ended(); }
  // A connection can break with both ends alive.
  bool peer_is_dead() override { return false; }

  bool flush() override {
    // The peer's `finish` waits for this answer.
    if (ended(Lane::kMessage)) of(Lane::kMessage).stop_sending();
    bool moved = false;
    for (StripedLane& lane : lanes_) {
      for (FrameSocket& socket : lane.sockets) moved |= socket.flush();
    }
    return moved;
  }

  // Closing a socket that still receives messages would reset it, and lose what is under way.
  bool finish() override {
    if (flushed(Lane::kMessage)) of(Lane::kMessage).stop_sending();
    return ended(Lane::kMessage);
  }

  void arm(bool collective, std::vector<pollfd>& events) override {
    for (const FrameSocket& socket : of(Lane::kCollective).sockets) socket.arm(collective, events);
    for (const FrameSocket& socket : of(Lane::kMessage).sockets) socket.arm(true, events);
  }

 private:
  StripedLane& of(Lane lane) { return lanes_[static_cast<size_t>(lane)]; }
  const StripedLane& of(Lane lane) const { return lanes_[static_cast<size_t>(lane)]; }

  std::array<StripedLane, kLaneCount> lanes_;
};

}  // namespace

size_t tcp_max_body(int size) {
  const size_t room = share_per_peer(kLinkBudget, size) / (2 * kLaneCount);
  return std::min(kMaxChunk, round_down(room - FrameSocket::kOverhead, kCacheLine));
}

// Each stream may hold a frame that the kernel has not taken yet.
size_t tcp_max_bulk(size_t streams) { return round_down(kMaxChunk / streams, kCacheLine); }

std::unique_ptr<Transport> make_tcp_transport(int peer, int size, std::vector<Descriptor> sockets) {
  return std::make_unique<TcpTransport>(peer, size, std::move(sockets));
}

}  // namespace pgsdk
