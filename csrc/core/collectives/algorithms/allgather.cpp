#include "core/collectives/algorithms/algorithms.h"

namespace pgsdk::algorithms {

bool direct_allgather(Planner& planner, const Part& part) {
  Plan& plan = planner.add_round(planner.everyone());
  plan.own = part.own;
  plan.result = part.result;
  for (Edge& edge : plan.edges) {
    edge.data = part.own;
    edge.destination = part.expected[edge.peer].bytes;
  }
  return true;
}

// Each rank's piece goes to its relay on each host. In each later round, every relay passes one of
// the pieces that it has received on to the local ranks.
bool hierarchical_allgather(Planner& planner, const Part& part) {
  const Topology& topology = planner.relayed();
  const std::vector<int>& hosts = topology.hosts();
  const int rank = planner.rank();
  Plan& across = planner.add_round(planner.everyone());
  across.own = part.own;
  across.result = part.result;
  for (Edge& edge : across.edges) {
    if (topology.relay(hosts[edge.peer], rank) == edge.peer) edge.data = part.own;
    if (topology.relay(hosts[rank], edge.peer) == rank) {
      edge.destination = part.expected[edge.peer].bytes;
    }
  }
  const std::vector<std::vector<int>>& clients = planner.clients();
  for (size_t round = 0; round < clients[0].size(); ++round) {
    const auto piece = [&](size_t relay) {
      return round < clients[relay].size() ? part.expected[clients[relay][round]].bytes : Cursor();
    };
    Plan& inside = planner.add_round(planner.local_ranks());
    for (size_t relay = 0; relay < inside.edges.size(); ++relay) {
      inside.edges[relay].data = piece(inside.self);
      inside.edges[relay].destination = piece(relay);
    }
  }
  return true;
}

}  // namespace pgsdk::algorithms
