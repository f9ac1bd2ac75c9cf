#include "core/tests/lockstep.h"

#include <algorithm>
#include <deque>
#include <list>
#include <map>

#include "core/tests/runner.h"

namespace pgsdk::test {
namespace {

struct Packet {
  Head head;
  std::vector<std::byte> body;
  int sent_at;
};

struct Wire {
  std::list<Packet> packets;
  size_t bytes = 0;
};

struct Wires {
  std::map<std::pair<int, int>, Wire> by_ends;  // only those that were used
  int tick = 0;
};

class CountingTransport final : public Transport {
 public:
  CountingTransport(Wires& wires, int rank, int peer)
      : Transport(peer, kMaxChunk), wires_(wires), rank_(rank) {}

  bool can_send(Lane, size_t) override { return true; }
  bool flush() override { return false; }
  bool ended(Lane) const override { return false; }
  void pop(Lane) override { wires_.by_ends[{peer, rank_}].packets.pop_front(); }

  void send(Lane, const Head& head, Bytes body) override {
    Wire& wire = wires_.by_ends[{rank_, peer}];
    wire.packets.push_back({head, {body.begin(), body.end()}, wires_.tick});
    wire.bytes += body.size();
    wires_.by_ends[{peer, rank_}];
  }

  std::optional<Frame> peek(Lane) override {
    const std::list<Packet>& packets = wires_.by_ends[{peer, rank_}].packets;
    if (packets.empty() || packets.front().sent_at == wires_.tick) return std::nullopt;
    return Frame{packets.front().head, packets.front().body};
  }

 private:
  Wires& wires_;
  int rank_;
};

Traffic count(const Topology& topology, const Wires& wires) {
  Traffic traffic{wires.tick, 0, 0, std::vector<size_t>(topology.ranks_by_host().size())};
  std::vector<size_t> bytes(topology.size()), links(topology.size());
  for (const auto& [ends, wire] : wires.by_ends) {
    CHECK(wire.packets.empty(), "a frame was left over");
    const auto [from, to] = ends;
    traffic.bytes = std::max(traffic.bytes, bytes[from] += wire.bytes);
    traffic.links = std::max(traffic.links, ++links[from]);
    const int host = topology.hosts()[from];
    if (host != topology.hosts()[to]) traffic.bytes_leaving[host] += wire.bytes;
  }
  return traffic;
}

}  // namespace

Traffic run_in_lockstep(const Topology& topology, const std::vector<Collective*>& calls) {
  const int size = topology.size();
  Wires wires;
  std::vector<Links> links(size);
  std::list<Schedule> running;
  for (int rank = 0; rank < size; ++rank) {
    links[rank].resize(size);
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank)
        links[rank][peer] =
            std::make_unique<Link>(std::make_unique<CountingTransport>(wires, rank, peer));
    }
    running.emplace_back(rank, topology, links[rank]).start(*calls[rank]);
  }
  const auto finishes = [](Schedule& schedule) {
    Progress step = Progress::kMoved;
    while (step == Progress::kMoved) step = schedule.step();
    CHECK(step != Progress::kMismatch);
    return step == Progress::kDone;
  };
  while (running.remove_if(finishes), !running.empty()) CHECK(++wires.tick < 10000, "it hangs");
  return count(topology, wires);
}

}  // namespace pgsdk::test
