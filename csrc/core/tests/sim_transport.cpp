#include "core/tests/sim_transport.h"

#include <algorithm>

#include "core/memory/region.h"

namespace pgsdk::test {
namespace {

class SimTransport final : public Transport, private LocalPeer {
 public:
  SimTransport(Cable& cable, int side)
      : Transport(0, cable.max_body, cable.max_bulk),
        cable_(cable),
        now_(cable.network.now),
        side_(side) {}

  ~SimTransport() override {
    for (Cable::Wire& wire : cable_.wires[side_]) {
      wire.packets.remove_if([&](const Cable::Packet& packet) { return packet.leaves > now_; });
    }
    if (!cable_.silent) cable_.cut(false);
  }

  bool can_send(Lane lane, size_t /*body_size*/) override {
    // A stream's writes to a peer that is gone are dropped; a ring just stays full.
    return (cable_.broken && cable_.stream) || out(lane).packets.size() < cable_.capacity;
  }

  void send(Lane lane, const Head& head, Bytes body) override {
    CHECK(can_send(lane, body.size()) && body.size() <= max_bulk);
    if (cable_.broken || cable_.silent) return;
    auto& packets = out(lane).packets;
    Cable::Packet packet{head, {body.begin(), body.end()}, now_, now_};
    if (cable_.stream) packet.leaves = cable_.after_delay(now_);
    packet.arrives = cable_.after_delay(packet.leaves);
    if (!packets.empty()) {
      packet.leaves = std::max(packet.leaves, packets.back().leaves);
      packet.arrives = std::max(packet.arrives, packets.back().arrives);
    }
    packets.push_back(std::move(packet));
  }

  std::optional<Frame> peek(Lane lane) override {
    const Cable::Wire& wire = in(lane);
    if (wire.packets.empty() && cable_.stream) ended_[index(lane)] = now_ >= wire.ends;
    if (wire.packets.empty() || wire.packets.front().arrives > now_) return std::nullopt;
    return Frame{wire.packets.front().head, wire.packets.front().body};
  }

  void pop(Lane lane) override {
    CHECK(peek(lane));
    in(lane).packets.pop_front();
    cable_.after_delay(now_);
  }

  bool flush() override { return false; }

  bool flushed(Lane lane) const override {
    return out(lane).packets.empty() || out(lane).packets.back().leaves <= now_;
  }

  void refresh() override {
    if (cable_.stream) return;
    ended_[0] = ended_[1] = now_ >= std::max(in(Lane::kCollective).ends, in(Lane::kMessage).ends);
  }

  bool ended(Lane lane) const override { return ended_[index(lane)]; }
  bool finish() override { return flushed(Lane::kMessage); }
  LocalPeer* local_peer() override {
    return cable_.local ? static_cast<LocalPeer*>(this) : nullptr;
  }

 private:
  bool share(const Region& region) override {
    cable_.regions[region.id()] =
        std::make_shared<Mapping>(region.fd(), region.bytes(), Mapping::Use::kPeersRegion);
    return true;
  }
  std::shared_ptr<const Mapping> find(uint64_t region) override { return cable_.regions[region]; }
  void forget(uint64_t region) override { cable_.regions.erase(region); }
  void wake_peer() override {}

  static size_t index(Lane lane) { return static_cast<size_t>(lane); }
  Cable::Wire& out(Lane lane) const { return cable_.wires[side_][index(lane)]; }
  Cable::Wire& in(Lane lane) const { return cable_.wires[1 - side_][index(lane)]; }

  Cable& cable_;
  const TimePoint& now_;
  int side_;
  bool ended_[kLaneCount] = {};
};

}  // namespace

Cable::Cable(Network& network)
    : network(network),
      max_body(network.random.pick({64, 192, 1024, 4096, 65536})),
      max_bulk(max_body * network.random.pick({1, 4})),
      capacity(network.random.pick({1, 1, 2, 16})),
      most_delay_us(network.random.pick({0, 0, 20, 100})),
      stream(network.random.one_in(2)) {}

TimePoint Cable::after_delay(TimePoint start) {
  const TimePoint end = start + std::chrono::microseconds(network.random.below(most_delay_us + 1));
  network.busy_until = std::max(network.busy_until, end);
  return end;
}

void Cable::cut(bool lossy) {
  if (std::exchange(broken, true)) return;
  for (auto& side : wires) {
    for (Wire& wire : side) {
      while (lossy && !wire.packets.empty() && wire.packets.back().arrives > network.now) {
        wire.packets.pop_back();
      }
      const TimePoint last = wire.packets.empty() ? network.now : wire.packets.back().arrives;
      wire.ends = after_delay(std::max(network.now, last));
    }
  }
}

std::unique_ptr<Transport> make_sim_transport(Cable& cable, int side) {
  return std::make_unique<SimTransport>(cable, side);
}

}  // namespace pgsdk::test
