#include "core/collectives/algorithms/algorithms.h"

namespace pgsdk::algorithms {
namespace {

void add_reduce_round(Planner& planner, std::span<const int> team, const Cursor& data,
                      const Cursor& result, int root, const Reducer& reducer) {
  Plan& plan = planner.add_round(team);
  plan.reducer = reducer;
  for (Edge& edge : plan.edges) {
    if (edge.peer == root) edge.operands = data;
  }
  if (planner.rank() != root) return;
  plan.own = data;
  plan.result = result;
}

}  // namespace

bool direct_reduce(Planner& planner, const Part& part) {
  add_reduce_round(planner, planner.everyone(), part.result, part.result, planner.root,
                   reducer_of(part));
  return true;
}

// Each host reduces to the root's relay there, and the relays reduce to the root. A relay's own
// tensor must not change, so the partial result goes to scratch memory, one segment at a time.
bool hierarchical_reduce(Planner& planner, const Part& part) {
  const Topology& topology = planner.relayed();
  const Reducer& reducer = reducer_of(part);
  const std::vector<int> relays = topology.relays(planner.root);
  const int relay = relays[topology.hosts()[planner.rank()]];
  const size_t offset = planner.next_segment(Planner::kScratchBytes);
  const Cursor segment = part.result.slice(offset, Planner::kScratchBytes);
  const Cursor partial = planner.scratch(0, segment.remaining());
  const double early = early_divisor(reducer, topology.largest_host());
  add_reduce_round(planner, planner.local_ranks(), segment, partial, relay,
                   reducer.dividing_by(early));
  if (planner.rank() == relay) {
    add_reduce_round(planner, relays, partial, segment, planner.root,
                     reducer.dividing_by(topology.size() / early));
  }
  return planner.planned >= part.result.remaining();
}

}  // namespace pgsdk::algorithms
