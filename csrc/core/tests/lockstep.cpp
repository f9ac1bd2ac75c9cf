#include "core/tests/lockstep.h"

#include <sys/resource.h>

#include <algorithm>
#include <list>
#include <map>

#include "core/tests/runner.h"
#include "core/transport/shm/shm_transport.h"
#include "core/transport/tcp/tcp_transport.h"

namespace pgsdk::test {
namespace {

// The time model, in seconds and bytes a second. A tick lasts as long as its busiest core, memory
// or network card needs, plus one delay. benchmarks/README.md repeats these assumptions.
constexpr double kCoreRate = 10e9;
constexpr double kHostMemoryRate = 200e9;
constexpr double kNetworkRate = 100e9 / 8;
constexpr double kSharedFrameTime = 0.1e-6;
constexpr double kTcpFrameTime = 3e-6;
constexpr double kSharedDelay = 0.3e-6;
constexpr double kNetworkDelay = 10e-6;

struct Packet {
  Head head;
  std::vector<std::byte> copy;
  Bytes body;  // It lies in the copy, or in the sender's outbox.
  int sent_at;
};

struct Wire {
  std::list<Packet> packets;
  uint32_t sent = 0;
  size_t bytes = 0;
};

class Cluster {
 public:
  explicit Cluster(const Topology& topology)
      : topology_(topology), copied_(topology.size()), last_staged_(topology.size()) {}

  bool is_local(int rank, int peer) const { return host(rank) == host(peer); }
  Wire& wire(int from, int to) { return wires_[{from, to}]; }
  int tick() const { return traffic_.rounds; }

  void send(int from, int to, const Head& head, Bytes body, bool staged) {
    Packet& packet = wire(from, to).packets.emplace_back(Packet{head, {}, body, tick()});
    if (!staged) packet.body = packet.copy = {body.begin(), body.end()};
    wire(from, to).bytes += body.size();
    ++wire(from, to).sent;
    wire(to, from);
    // The readers of one chunk are sent it one after another, while it has not been read.
    const bool again = staged && std::exchange(last_staged_[from], body.data()) == body.data();
    copied_[from] += again ? 0 : body.size();
    charge(from, to, again ? 0 : body.size());
    size_t& largest =
        is_local(from, to) ? traffic_.largest_shared_frame : traffic_.largest_tcp_frame;
    largest = std::max(largest, body.size());
    if (!is_local(from, to)) network_[host(from)] += body.size() / kNetworkRate;
  }

  void pop(int from, int to) {
    charge(to, from, wire(from, to).packets.front().body.size());
    wire(from, to).packets.pop_front();
  }

  void end_tick() {
    double longest = 0;
    const double delay = network_.empty() ? kSharedDelay : kNetworkDelay;
    for (auto* busy : {&cores_, &memory_, &network_}) {
      for (const auto& [index, seconds] : std::exchange(*busy, {}))
        longest = std::max(longest, seconds);
    }
    traffic_.seconds += longest + delay;
    std::ranges::fill(last_staged_, nullptr);
  }
  void next_tick() { CHECK(++traffic_.rounds < 100000, "it hangs"); }

  Traffic count() const {
    Traffic traffic = traffic_;
    traffic.bytes_copied = std::ranges::max(copied_);
    traffic.bytes_leaving.resize(topology_.ranks_by_host().size());
    const std::vector<int> nodes = topology_.by_numa_node().hosts();
    std::vector<size_t> bytes(topology_.size()), links(topology_.size());
    for (const auto& [ends, wire] : wires_) {
      CHECK(wire.packets.empty(), "a frame was left over");
      const auto [from, to] = ends;
      traffic.bytes = std::max(traffic.bytes, bytes[from] += wire.bytes);
      traffic.links = std::max(traffic.links, ++links[from]);
      if (!is_local(from, to)) traffic.bytes_leaving[host(from)] += wire.bytes;
      if (is_local(from, to) && nodes[from] != nodes[to])
        traffic.bytes_between_numa_nodes += wire.bytes;
    }
    return traffic;
  }

 private:
  int host(int rank) const { return topology_.hosts()[rank]; }

  // Each copy or sum reads its bytes and writes them.
  void charge(int rank, int peer, size_t bytes) {
    cores_[rank] += (is_local(rank, peer) ? kSharedFrameTime : kTcpFrameTime) + (bytes / kCoreRate);
    memory_[host(rank)] += 2 * bytes / kHostMemoryRate;
  }

  const Topology& topology_;
  std::map<std::pair<int, int>, Wire> wires_;  // only those that were used
  std::vector<size_t> copied_;
  std::vector<const std::byte*> last_staged_;
  std::map<int, double> cores_, memory_, network_;  // the seconds of this tick
  Traffic traffic_;
};

class CountingTransport final : public Transport, private SharedMemory {
 public:
  CountingTransport(Cluster& cluster, int rank, int peer, size_t max_body, size_t max_bulk)
      : Transport(peer, max_body, max_bulk), cluster_(cluster), rank_(rank) {}

  bool can_send(Lane, size_t) override { return true; }
  bool flush() override { return false; }
  bool ended(Lane) const override { return false; }
  void pop(Lane) override { cluster_.pop(peer, rank_); }

  void send(Lane, const Head& head, Bytes body) override {
    CHECK(body.size() <= max_bulk);
    cluster_.send(rank_, peer, head, body, false);
  }

  std::optional<Frame> peek(Lane) override {
    const std::list<Packet>& packets = cluster_.wire(peer, rank_).packets;
    if (packets.empty() || packets.front().sent_at == cluster_.tick()) return std::nullopt;
    return Frame{packets.front().head, packets.front().body};
  }

  SharedMemory* shared_memory() override {
    return cluster_.is_local(rank_, peer) ? static_cast<SharedMemory*>(this) : nullptr;
  }

 private:
  bool can_refer(Lane, const Region&) override { return true; }
  uint32_t refer(Lane, const Head& head, Bytes body, const Region&) override {
    cluster_.send(rank_, peer, head, body, true);
    return out().sent;
  }
  bool has_read(Lane lane, uint32_t number) const override {
    return out().sent - number >= unread(lane);
  }
  size_t unread(Lane) const override { return out().packets.size(); }

  // Nothing is exposed, or written in place.
  std::byte* send_buffer(Lane, size_t) override { return nullptr; }
  std::byte* reusable_body(Lane) override { return nullptr; }
  void send_back(Lane, const Head&) override { CHECK(false); }
  bool expose(Lane, const Head&, Bytes, const Region*) override { return false; }
  void fetch(Lane, size_t, std::span<std::byte>) override { CHECK(false); }
  bool revoked(Lane) const override { return false; }
  CoreSharing core_sharing() const override { return CoreSharing::kNone; }

  Wire& out() const { return cluster_.wire(rank_, peer); }

  Cluster& cluster_;
  int rank_;
};

// Each rank's outbox takes one.
void allow_all_descriptors() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

Traffic run_in_lockstep(Topology topology, const std::vector<Collective*>& calls) {
  allow_all_descriptors();
  topology.has_segments = false;
  const int size = topology.size();
  const size_t shared_body = shm_max_body(size);
  Cluster cluster(topology);
  std::vector<Links> links(size);
  std::vector<Workspace> workspaces(size);
  std::list<Schedule> running;
  for (int rank = 0; rank < size; ++rank) {
    links[rank].resize(size);
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      const bool local = cluster.is_local(rank, peer);
      links[rank][peer] = std::make_unique<Link>(std::make_unique<CountingTransport>(
          cluster, rank, peer, local ? shared_body : tcp_max_body(size),
          local ? 0 : tcp_max_bulk(1)));
    }
    running.emplace_back(rank, topology, links[rank], workspaces[rank]).start(*calls[rank]);
  }
  const auto finishes = [](Schedule& schedule) {
    Progress step = Progress::kMoved;
    while (step == Progress::kMoved) step = schedule.step();
    CHECK(step != Progress::kMismatch);
    return step == Progress::kDone;
  };
  while (running.remove_if(finishes), cluster.end_tick(), !running.empty()) cluster.next_tick();
  return cluster.count();
}

}  // namespace pgsdk::test
