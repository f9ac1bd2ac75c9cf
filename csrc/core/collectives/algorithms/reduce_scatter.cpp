#include <algorithm>

#include "core/collectives/algorithms/algorithms.h"

namespace pgsdk::algorithms {
namespace {

// How much of each piece a stage takes, so that the busiest relay's partial results fit its
// scratch memory.
size_t piece_segment_length(const Topology& topology) {
  const std::vector<std::vector<int>>& hosts = topology.ranks_by_host();
  const size_t smallest = std::ranges::min_element(hosts, {}, &std::vector<int>::size)->size();
  size_t clients = 0;
  for (const std::vector<int>& host : hosts) clients += (host.size() + smallest - 1) / smallest;
  return round_down(Planner::kScratchBytes / clients, kCacheLine);
}

}  // namespace

bool direct_reduce_scatter(Planner& planner, const Part& part) {
  Plan& plan = planner.add_round(planner.everyone());
  plan.own = part.own;
  plan.result = part.result;
  plan.reducer = part.reducer;
  for (Edge& edge : plan.edges) edge.operands = part.sent[edge.peer].bytes;
  return true;
}

// The reverse of the hierarchical allgather. A relay reduces its host's operands of each client's
// piece, and sends that partial result to the client, which reduces one from each host.
bool hierarchical_reduce_scatter(Planner& planner, const Part& part) {
  const Topology& topology = planner.relayed();
  const Reducer& reducer = reducer_of(part);
  const size_t length = piece_segment_length(topology);
  const size_t offset = planner.next_segment(length);
  const auto segment = [&](int rank) { return part.sent[rank].bytes.slice(offset, length); };
  const double early = early_divisor(reducer, topology.largest_host());

  const std::vector<std::vector<int>>& clients = planner.clients();
  std::vector<Cursor> partials(topology.size());
  for (size_t round = 0; round < clients[0].size(); ++round) {
    Plan& inside = planner.add_round(planner.local_ranks());
    inside.reducer = reducer.dividing_by(early);
    for (size_t relay = 0; relay < inside.edges.size(); ++relay) {
      if (round >= clients[relay].size()) continue;
      const int client = clients[relay][round];
      inside.edges[relay].operands = segment(client);
      if (relay != inside.self) continue;
      inside.own = segment(client);
      inside.result = partials[client] = planner.scratch(round * length, inside.own.remaining());
    }
  }
  Plan& across = planner.add_round(planner.everyone());
  across.reducer = reducer.dividing_by(topology.size() / early);
  across.own = partials[planner.rank()];
  across.result = part.result.slice(offset, length);
  for (Edge& edge : across.edges) {
    edge.operands = partials[edge.peer];
    edge.contributes = topology.relay(topology.hosts()[edge.peer], planner.rank()) == edge.peer;
  }
  return std::ranges::all_of(
      part.sent, [&](const Piece& piece) { return piece.bytes.remaining() <= planner.planned; });
}

}  // namespace pgsdk::algorithms
