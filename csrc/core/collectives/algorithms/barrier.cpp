#include "core/collectives/algorithms/algorithms.h"

namespace pgsdk::algorithms {

// In a flat group, each rank sends its fingerprint to every peer.
void barrier(Planner& planner) {
  if (planner.flat()) {
    planner.add_round(planner.everyone());
  } else {
    add_tree_rounds(planner, {}, nullptr);
  }
}

// On the way up, all members of a team send to its owners, and each owner reduces all the data.
// On the way down, the owners pass the result to the members that are not owners.
void add_tree_rounds(Planner& planner, const Cursor& data, const Reducer* reducer) {
  const std::span<const Level> levels = planner.levels(false);
  Plan* last = nullptr;
  for (const Level& level : levels) {
    Plan& plan = *(last = &planner.add_round(level.team));
    for (size_t index = 0; index < level.team.size(); ++index) {
      Edge& edge = plan.edges[index];
      if (index < level.owners) edge.operands = data;
      edge.fingerprint_sent |= index >= level.owners;
      edge.fingerprint_received |= !level.is_owner();
    }
    if (reducer == nullptr || !level.is_owner()) continue;
    plan.own = plan.result = data;
    plan.reducer = reducer->dividing_by(level.top ? planner.topology().size() : 1);
    plan.result_overwrites_operands = true;
  }
  for (auto level = levels.rbegin(); level != levels.rend(); ++level) {
    if (level->team.size() == level->owners) continue;
    Plan& plan = *(last = &planner.add_round(level->team));
    plan.is_told_balance = !level->is_owner();
    for (size_t index = 0; index < level->team.size(); ++index) {
      Edge& edge = plan.edges[index];
      const bool sends = index >= level->owners && index % level->owners == level->self;
      const bool receives = !level->is_owner() && index == level->self % level->owners;
      if (sends) edge.data = data;
      if (receives) edge.destination = data;
      edge.fingerprint_sent |= !sends;
      edge.fingerprint_received |= !receives;
    }
  }
  if (last != nullptr) last->knows_total_balance = !planner.checked;
}

}  // namespace pgsdk::algorithms
