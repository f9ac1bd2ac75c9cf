#include "core/tests/lockstep.h"

#include <algorithm>
#include <deque>
#include <list>
#include <map>

#include "core/tests/runner.h"

namespace pgsdk::test {
namespace {

struct SerializedObject {
  Head head;
  std::vector<std::byte> body;
  int sent_at;
};

struct Wire {
  std::list<SerializedObject> objects;
  size_t bytes = 0;
};

struct Wires {
  std::map<std::pair<int, int>, Wire> by_ends;  // only those that were used
  int tick = 0;
};

class CountingLink final : public Link {
 public:
  CountingLink(Wires& wires, int rank, int peer) : wires_(wires), rank_(rank), peer_(peer) {}

  size_t max_body() const override { return kMaxChunk; }
  bool can_send(Lane, size_t) override { return true; }
  bool flush() override { return false; }
  bool ended(Lane) const override { return false; }
  void pop(Lane) override { wires_.by_ends[{peer_, rank_}].objects.pop_front(); }

  void send(Lane, const Head& head, Bytes body) override {
    Wire& wire = wires_.by_ends[{rank_, peer_}];
    wire.objects.push_back({head, {body.begin(), body.end()}, wires_.tick});
    wire.bytes += body.size();
    wires_.by_ends[{peer_, rank_}];
  }

  std::optional<Frame> peek(Lane) override {
    const std::list<SerializedObject>& objects = wires_.by_ends[{peer_, rank_}].objects;
    if (objects.empty() || objects.front().sent_at == wires_.tick) return std::nullopt;
    return Frame{objects.front().head, objects.front().body};
  }

 private:
  Wires& wires_;
  int rank_;
  int peer_;
};

Traffic count(const Topology& topology, const Wires& wires) {
  Traffic traffic{wires.tick, 0, 0, std::vector<size_t>(topology.residents().size())};
  std::vector<size_t> bytes(topology.size()), links(topology.size());
  for (const auto& [ends, wire] : wires.by_ends) {
    CHECK(wire.objects.empty(), "a frame was left over");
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
      if (peer != rank) links[rank][peer] = std::make_unique<CountingLink>(wires, rank, peer);
    }
    running.emplace_back(rank, topology, links[rank]).start(*calls[rank]);
  }
  const auto finishes = [](Schedule& schedule) {
    Exchange::Step step = Exchange::Step::kMoved;
    while (step == Exchange::Step::kMoved) step = schedule.step();
    CHECK(step != Exchange::Step::kMismatch);
    return step == Exchange::Step::kDone;
  };
  while (running.remove_if(finishes), !running.empty()) CHECK(++wires.tick < 10000, "it hangs");
  return count(topology, wires);
}

}  // namespace pgsdk::test
