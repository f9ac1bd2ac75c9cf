#include "core/collectives/planner.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace pgsdk {
namespace {

using Pattern = Collective::Pattern;

// The choice of `is_reduced_whole` where there are several levels, in bytes of the tensors.
constexpr size_t kWholeBytes = 8 * kKiB;

bool is_small(const Collective::Part& part) { return part.result.remaining() <= kWholeBytes; }

}  // namespace

Cursor slice_of(const Cursor& all, size_t index, size_t count) {
  const size_t length = round_up((all.remaining() + count - 1) / count, kCacheLine);
  return all.slice(index * length, length);
}

double early_divisor(const Reducer& reducer, size_t widest_team) {
  return reducer.codec() ? static_cast<double>(std::bit_ceil(widest_team)) : 1;
}

Planner::Planner(int rank, Topology topology)
    : rank_(rank),
      topology_(std::move(topology)),
      flat_(topology_.flat()),
      everyone_(topology_.size()),
      whole_levels_(topology_.levels(rank, false)),
      sliced_levels_(topology_.levels(rank, true)) {
  std::iota(everyone_.begin(), everyone_.end(), 0);
}

void Planner::start(const Collective& collective) {
  collective_ = &collective;
  part_index_ = offset_ = 0;
  checked_ = false;
}

bool Planner::next_stage() {
  const size_t parts =
      collective_->pattern() == Pattern::kNothing ? 0 : collective_->parts().size();
  for (Rounds& track : tracks_) track.given = track.planned = 0;
  while (!has_round(Track::kMain) && !has_round(Track::kSide)) {
    if (checked_ && part_index_ >= parts) return false;
    plan_more();
    checked_ = true;
  }
  return true;
}

// Until the call is checked, the round greets and hears all of its team.
Plan& Planner::add_round(std::span<const int> team) {
  Rounds& track = rounds(laying_);
  if (track.planned == track.plans.size()) track.plans.emplace_back();
  Plan& plan = track.plans[track.planned++];
  plan.own = plan.result = {};
  plan.reducer.reset();
  plan.codec.reset();
  plan.result_overwrites_terms = plan.is_told_balance = false;
  plan.hears_all = !checked_ && team.size() == everyone_.size();
  plan.routes.resize(team.size());
  for (size_t index = 0; index < team.size(); ++index) {
    Route& route = plan.routes[index] = Route();
    route.peer = team[index];
    route.greeted = route.heard = checked_;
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
    scratch_memory_ = std::make_unique_for_overwrite<std::byte[]>(kPlannerScratch);
    scratch_.emplace(scratch_memory_.get(), DType(), std::vector<int64_t>{kPlannerScratch});
  }
  return {&*scratch_, offset, length};
}

void Planner::plan_more() {
  const Pattern pattern = collective_->pattern();
  if (pattern == Pattern::kNothing)
    return flat_ ? void(add_round(everyone_)) : whole_rounds({}, nullptr);
  const Part& part = collective_->parts()[part_index_];
  const bool carries_check =
      flat_ ? !compresses(part) : pattern == Pattern::kAllreduce && is_small(part);
  if (!checked_ && !carries_check) return whole_rounds({}, nullptr);
  if (!plan_part(part)) return;
  ++part_index_;
  offset_ = 0;
}

// False while segments of the part are left.
bool Planner::plan_part(const Part& part) {
  const bool layered = topology_.layered();
  const int root = collective_->root();
  switch (collective_->pattern()) {
    case Pattern::kAllreduce:
      if (flat_ && !compresses(part)) {
        direct_allreduce(everyone_, part.result, reducer_of(part));
      } else if (is_small(part)) {
        whole_allreduce(part);
      } else {
        return sliced_allreduce(part);
      }
      break;
    case Pattern::kBroadcast:
      flat_ ? direct_broadcast(everyone_, part.result, root) : layered_broadcast(part);
      break;
    case Pattern::kReduce:
      if (layered) return layered_reduce(part);
      direct_reduce(everyone_, part.result, part.result, root).reducer = part.reducer;
      break;
    case Pattern::kAllgather:
      layered ? layered_allgather(part) : direct_pieces(part);
      break;
    case Pattern::kReduceScatter:
      if (layered) return layered_reduce_scatter(part);
      [[fallthrough]];
    default:
      direct_pieces(part);
  }
  return true;
}

void Planner::direct_allreduce(std::span<const int> team, const Cursor& all,
                               const Reducer& reducer) {
  Plan& plan = add_round(team);
  plan.reducer = reducer;
  if (is_reduced_whole(all.remaining(), team.size())) {
    plan.own = plan.result = all;
    for (Route& route : plan.routes) route.terms = all;
    plan.result_overwrites_terms = true;
    return;
  }
  plan.own = plan.result = slice_of(all, plan.self, team.size());
  for (size_t index = 0; index < team.size(); ++index) {
    Route& route = plan.routes[index];
    route.terms = route.landing = slice_of(all, index, team.size());
    route.data = plan.result;
  }
}

void Planner::direct_broadcast(std::span<const int> team, const Cursor& all, int root) {
  for (Route& route : add_round(team).routes) {
    if (rank_ == root) route.data = all;
    if (route.peer == root) route.landing = all;
  }
}

// The caller sets the reducer.
Plan& Planner::direct_reduce(std::span<const int> team, const Cursor& all, const Cursor& result,
                             int root) {
  Plan& plan = add_round(team);
  for (Route& route : plan.routes) {
    if (route.peer == root) route.terms = all;
  }
  if (rank_ == root) {
    plan.own = all;
    plan.result = result;
  }
  return plan;
}

void Planner::direct_pieces(const Part& part) {
  Plan& plan = add_round(everyone_);
  plan.own = part.own;
  plan.result = part.result;
  plan.reducer = part.reducer;
  for (Route& route : plan.routes) {
    if (!part.expected.empty()) route.landing = part.expected[route.peer].bytes;
    (part.reducer ? route.terms : route.data) =
        part.sent.empty() ? part.own : part.sent[route.peer].bytes;
  }
}

bool Planner::compresses(const Part& part) const {
  return part.wire != nullptr && topology_.residents().size() > 1 && !is_small(part);
}

}  // namespace pgsdk
