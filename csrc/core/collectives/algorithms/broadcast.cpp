#include "core/collectives/algorithms/algorithms.h"

namespace pgsdk::algorithms {
namespace {

// Past this size, the root sends each host only a slice, so that it sends the data just once.
constexpr size_t kMaxUnslicedBytes = 64 * kKiB;
// Between two hosts the data goes in segments, so that one is passed on while the next arrives.
constexpr size_t kSegmentBytes = kMiB;

void add_broadcast_round(Planner& planner, std::span<const int> team, const Cursor& data,
                         int root) {
  for (Edge& edge : planner.add_round(team).edges) {
    if (planner.rank() == root) edge.data = data;
    if (edge.peer == root) edge.destination = data;
  }
}

// The root scatters slices to the other hosts' relays, which then allgather them.
void scatter_and_allgather(Planner& planner, std::span<const int> relays, const Cursor& data) {
  const int rank = planner.rank();
  const int root = planner.root;
  const std::vector<int>& hosts = planner.relayed().hosts();
  const auto slice = [&](int relay) {
    if (relay == root) return Cursor();
    return slice_of(data, hosts[relay] - (hosts[relay] > hosts[root] ? 1 : 0), relays.size() - 1);
  };
  for (Edge& edge : planner.add_round(relays).edges) {
    if (rank == root) edge.data = slice(edge.peer);
    if (edge.peer == root) edge.destination = slice(rank);
  }
  for (Edge& edge : planner.add_round(relays).edges) {
    if (rank == root || edge.peer == root) continue;
    edge.data = slice(rank);
    edge.destination = slice(edge.peer);
  }
}

}  // namespace

bool direct_broadcast(Planner& planner, const Part& part) {
  add_broadcast_round(planner, planner.everyone(), part.result, planner.root);
  return true;
}

// The data goes to the root's relay on each host, which passes it on to the local ranks.
bool hierarchical_broadcast(Planner& planner, const Part& part) {
  const std::vector<int> relays = planner.relayed().relays(planner.root);
  const int relay = relays[planner.relayed().hosts()[planner.rank()]];
  const bool sliced = relays.size() > 2 && part.result.remaining() > kMaxUnslicedBytes;
  const size_t length = relays.size() == 2 ? kSegmentBytes : part.result.remaining();
  const Cursor data = part.result.slice(planner.next_segment(length), length);
  if (planner.rank() == relay) {
    sliced ? scatter_and_allgather(planner, relays, data)
           : add_broadcast_round(planner, relays, data, planner.root);
  }
  add_broadcast_round(planner, planner.local_ranks(), data, relay);
  return planner.planned >= part.result.remaining();
}

}  // namespace pgsdk::algorithms
