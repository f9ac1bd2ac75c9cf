#include "core/planner.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace pgsdk {
namespace {

using Pattern = Collective::Pattern;

// Up to this many bytes sent a rank, allreduce takes one trip, with every rank reducing it all.
// Past it, each rank reduces a slice and shares it. Set by `python -m pgsdk bench --ops allreduce`.
constexpr size_t kOneTripBytes = 32 * kKiB;
// The same choice where there are several levels, in bytes of the tensors.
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
  part_index_ = offset_ = planned_ = given_ = 0;
  checked_ = false;
}

Plan* Planner::next() {
  const size_t parts =
      collective_->pattern() == Pattern::kNothing ? 0 : collective_->parts().size();
  while (given_ == planned_) {
    if (checked_ && part_index_ >= parts) return nullptr;
    given_ = planned_ = 0;
    plan_more();
    checked_ = true;
  }
  return &rounds_[given_++];
}

// Until the call is checked, the round greets and hears all of its team.
Plan& Planner::add_round(std::span<const int> team) {
  if (planned_ == rounds_.size()) rounds_.emplace_back();
  Plan& plan = rounds_[planned_++];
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

Plan& Planner::add_copy(Cursor from, Cursor to) {
  Plan& plan = add_round({&rank_, 1});
  plan.own = from;
  plan.result = to;
  return plan;
}

Cursor Planner::scratch(size_t offset, size_t length) {
  if (!scratch_) {
    scratch_memory_ = std::make_unique_for_overwrite<std::byte[]>(kPlannerScratch);
    scratch_.emplace(scratch_memory_.get(), DType(), std::vector<int64_t>{kPlannerScratch});
  }
  return {&*scratch_, offset, length};
}

Cursor Planner::next_segment(const Cursor& all, size_t most) {
  return all.slice(std::exchange(offset_, offset_ + most), most);
}

void Planner::plan_more() {
  const Pattern pattern = collective_->pattern();
  if (pattern == Pattern::kNothing)
    return flat_ ? void(add_round(everyone_)) : whole_allreduce(nullptr);
  const Part& part = collective_->parts()[part_index_];
  const bool carries_check =
      flat_ ? !compresses(part) : pattern == Pattern::kAllreduce && is_small(part);
  if (!checked_ && !carries_check) return whole_allreduce(nullptr);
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
        whole_allreduce(&part);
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
  if (all.remaining() * (team.size() - 1) <= kOneTripBytes) {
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

// Each carrier reduces all the data. It works on a copy, as the call may not be checked yet, and in
// float32 for narrow floats, which are thus rounded once. With no part, it is a barrier.
void Planner::whole_allreduce(const Part* part) {
  const Cursor tensors = part != nullptr ? part->result : Cursor();
  const std::optional<Reducer> given = part != nullptr ? part->reducer : std::nullopt;
  const std::optional<Codec> codec = given ? given->codec() : std::nullopt;
  const size_t bytes = tensors.remaining();
  const Cursor all = scratch(0, codec ? codec->floats_in(bytes) * sizeof(float) : bytes);
  const auto convert = [&](const Cursor& from, const Cursor& to, bool encodes) {
    if (bytes == 0) return;
    Plan& plan = add_copy(from, to);
    plan.codec = codec;
    plan.encodes = encodes;
  };

  convert(tensors, all, false);
  for (const Level& level : whole_levels_) {
    Plan& plan = add_round(level.team);
    for (size_t index = 0; index < level.team.size(); ++index) {
      Route& route = plan.routes[index];
      if (index < level.carriers) route.terms = all;
      route.greeted |= index >= level.carriers;
      route.heard |= !level.carries();
    }
    if (!given || !level.carries()) continue;
    plan.own = plan.result = all;
    plan.reducer = given->in_float().dividing_by(level.top ? topology_.size() : 1);
    plan.result_overwrites_terms = true;
  }
  for (auto level = whole_levels_.rbegin(); level != whole_levels_.rend(); ++level) {
    if (level->team.size() == level->carriers) continue;
    Plan& plan = add_round(level->team);
    plan.is_told_balance = !level->carries();
    for (size_t index = 0; index < level->team.size(); ++index) {
      Route& route = plan.routes[index];
      const bool gives = index >= level->carriers && index % level->carriers == level->self;
      const bool takes = !level->carries() && index == level->self % level->carriers;
      if (gives) route.data = all;
      if (takes) route.landing = all;
      route.greeted |= !gives;
      route.heard |= !takes;
    }
  }
  rounds_[planned_ - 1].hears_all = !checked_;
  convert(all, tensors, true);
}

bool Planner::sliced_allreduce(const Part& part) {
  size_t most = part.result.remaining();
  const DType* wire = compresses(part) ? part.wire : nullptr;
  if (const std::optional<Codec> codec =
          wire != nullptr ? Codec::of(wire->element) : std::nullopt) {
    most = round_down(codec->floats_in(kPlannerScratch) * sizeof(float), kCacheLine);
  }
  sliced_from(0, next_segment(part.result, most), reducer_of(part), topology_.size(), wire);
  return offset_ >= part.result.remaining();
}

// A reduce-scatter in the team, an allreduce of each slice on the levels above, and an allgather.
// `divisor` is what an average has yet to be divided by. Between hosts, floats travel as `wire`.
void Planner::sliced_from(size_t index, const Cursor& all, const Reducer& reducer, double divisor,
                          const DType* wire) {
  const Level& level = sliced_levels_[index];
  if (wire != nullptr && level.crosses_hosts) {
    const Reducer short_reducer(*wire, reducer.op());
    const std::optional<Codec> codec = short_reducer.codec();
    const Cursor packed = scratch(0, codec ? codec->bytes_for(all.remaining() / sizeof(float)) : 0);
    Plan& encoding = add_copy(all, packed);
    encoding.codec = codec;
    encoding.encodes = true;
    sliced_from(index, packed, short_reducer, divisor, nullptr);
    Plan& decoding = add_copy(packed, all);
    decoding.codec = codec;
    decoding.encodes = false;
    return;
  }
  if (level.top) return direct_allreduce(level.team, all, reducer.dividing_by(divisor));

  const auto slice = [&](size_t member) {
    return member < level.carriers ? slice_of(all, member, level.carriers) : Cursor();
  };
  const double early = early_divisor(reducer, level.widest);
  Plan& up = add_round(level.team);
  up.own = up.result = slice(level.self);
  up.reducer = reducer.dividing_by(early);
  for (size_t member = 0; member < level.team.size(); ++member) {
    up.routes[member].terms = slice(member);
  }
  if (level.carries()) sliced_from(index + 1, slice(level.self), reducer, divisor / early, wire);
  Plan& down = add_round(level.team);
  for (size_t member = 0; member < level.team.size(); ++member) {
    down.routes[member].data = slice(level.self);
    down.routes[member].landing = slice(member);
  }
}

}  // namespace pgsdk
