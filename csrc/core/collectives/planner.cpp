#include "core/collectives/planner.h"

#include <algorithm>
#include <numeric>

namespace pgsdk {

Planner::Planner(int rank, Topology topology)
    : rank_(rank),
      topology_(std::move(topology)),
      relayed_(topology_.spans_hosts() ? topology_ : topology_.by_numa_node()),
      flat_(topology_.flat()),
      everyone_(topology_.size()),
      levels_{topology_.levels(rank, false), topology_.levels(rank, true)} {
  std::iota(everyone_.begin(), everyone_.end(), 0);
}

const std::vector<std::vector<int>>& Planner::clients() {
  if (!clients_.empty()) return clients_;
  const std::vector<int>& local = local_ranks();
  std::vector<std::vector<int>> clients(local.size());
  for (const int rank : everyone_) {
    const int relay = relayed_.relay(relayed_.hosts()[rank_], rank);
    clients[std::ranges::lower_bound(local, relay) - local.begin()].push_back(rank);
  }
  return clients_ = std::move(clients);
}

void Planner::clear_rounds() {
  for (Rounds& each : tracks_) each.taken = each.added = 0;
  track = Track::kMain;
}

Plan& Planner::add_round(std::span<const int> team) {
  Rounds& list = rounds(track);
  if (list.added == list.plans.size()) list.plans.emplace_back();
  Plan& plan = list.plans[list.added++];
  plan.own = plan.result = plan.sliced = {};
  plan.reducer.reset();
  plan.codec.reset();
  plan.result_overwrites_operands = plan.is_told_balance = false;
  plan.knows_total_balance = !checked && team.size() == everyone_.size();
  plan.edges.resize(team.size());
  for (size_t index = 0; index < team.size(); ++index) {
    Edge& edge = plan.edges[index] = Edge();
    edge.peer = team[index];
    edge.fingerprint_sent = edge.fingerprint_received = checked;
    if (team[index] == rank_) plan.self = index;
  }
  return plan;
}

void Planner::add_conversion(Cursor from, Cursor to, const std::optional<Codec>& codec,
                             bool encodes) {
  Plan& plan = add_round({&rank_, 1});
  plan.own = from;
  plan.result = to;
  plan.codec = codec;
  plan.encodes = encodes;
}

Cursor Planner::scratch(size_t offset, size_t length) {
  if (!scratch_) {
    scratch_memory_ = std::make_unique_for_overwrite<std::byte[]>(kScratchBytes);
    scratch_.emplace(scratch_memory_.get(), DType(), std::vector<int64_t>{kScratchBytes});
  }
  return {&*scratch_, offset, length};
}

}  // namespace pgsdk
