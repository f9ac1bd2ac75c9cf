// The algorithms that go up and down the levels of the topology: barrier and allreduce.
#include <algorithm>

#include "core/collectives/planner.h"

namespace pgsdk {
namespace {

// Across hosts, a large allreduce goes in segments, so that the work inside each host hides behind
// the link. Each segment costs a round trip. These are estimates, which
// `python benchmarks/network.py` has checked but not tuned.
constexpr size_t kLeastSegment = 4 * kMiB;
constexpr size_t kMostSegments = 12;

Cursor carried_by(size_t member, const Level& level, const Cursor& all) {
  return member < level.carriers ? slice_of(all, member, level.carriers) : Cursor();
}

// What this rank still carries after those levels.
Cursor carried(std::span<const Level> levels, Cursor all) {
  for (const Level& level : levels) all = carried_by(level.self, level, all);
  return all;
}

}  // namespace

// Each carrier of a team reduces all its data, and hands the result to the others at the end.
// With no data, this is a barrier.
void Planner::whole_rounds(const Cursor& all, const Reducer* reducer) {
  Plan* last = nullptr;
  for (const Level& level : whole_levels_) {
    Plan& plan = *(last = &add_round(level.team));
    for (size_t index = 0; index < level.team.size(); ++index) {
      Route& route = plan.routes[index];
      if (index < level.carriers) route.terms = all;
      route.greeted |= index >= level.carriers;
      route.heard |= !level.carries();
    }
    if (reducer == nullptr || !level.carries()) continue;
    plan.own = plan.result = all;
    plan.reducer = reducer->dividing_by(level.top ? topology_.size() : 1);
    plan.result_overwrites_terms = true;
  }
  for (auto level = whole_levels_.rbegin(); level != whole_levels_.rend(); ++level) {
    if (level->team.size() == level->carriers) continue;
    Plan& plan = *(last = &add_round(level->team));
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
  if (last != nullptr) last->hears_all = !checked_;
}

// It works on a copy, as the call may not be checked yet, and in float32 for narrow floats, which
// are thus rounded once.
void Planner::whole_allreduce(const Part& part) {
  const std::optional<Codec>& codec = reducer_of(part).codec();
  const Reducer reducer = reducer_of(part).in_float();
  const size_t bytes = part.result.remaining();
  const Cursor copy = scratch(0, codec ? codec->floats_in(bytes) * sizeof(float) : bytes);
  add_conversion(part.result, copy, codec, false);
  whole_rounds(copy, &reducer);
  add_conversion(copy, part.result, codec, true);
}

// A reduce-scatter in each team on the way up, and an allgather on the way down. One stage takes
// three segments a step each: one rises inside its host, one crosses between hosts, and one falls.
bool Planner::sliced_allreduce(const Part& part) {
  const DType* wire = compresses(part) ? part.wire : nullptr;
  const size_t length = segment_length(part.result.remaining(), wire);
  const size_t offset = next_offset(length);
  const auto is_inner = [](const Level& level) { return !level.crosses_hosts && !level.top; };
  const auto first_outer = std::ranges::find_if_not(sliced_levels_, is_inner);
  const Levels inner(sliced_levels_.begin(), first_outer);
  const Levels outer(first_outer, sliced_levels_.end());
  const size_t lag = topology_.layered() && length < part.result.remaining() ? length : 0;
  const auto segment = [&](size_t behind) {
    return offset < behind ? Cursor() : part.result.slice(offset - behind, length);
  };

  const double divisor = topology_.size() / rise(inner, segment(0), reducer_of(part));
  // The two tracks share no link: one stays inside this host, and the other leaves it.
  if (lag > 0) laying_ = Track::kSide;
  if (!outer.empty()) cross(outer, carried(inner, segment(lag)), reducer_of(part), divisor, wire);
  laying_ = Track::kMain;
  fall(inner, segment(2 * lag));
  return offset_ >= part.result.remaining() + (2 * lag);
}

size_t Planner::segment_length(size_t bytes, const DType* wire) const {
  if (const auto codec = wire != nullptr ? Codec::of(wire->element) : std::nullopt) {
    return round_down(codec->floats_in(kPlannerScratch) * sizeof(float), kCacheLine);
  }
  const size_t segments = std::clamp<size_t>(bytes / kLeastSegment, 1, kMostSegments);
  return topology_.layered() ? round_up((bytes / segments) + 1, kCacheLine) : bytes;
}

// Returns what an average has been divided by on the way.
double Planner::rise(Levels levels, Cursor all, const Reducer& reducer) {
  double divided = 1;
  for (const Level& level : levels) {
    const double early = early_divisor(reducer, level.widest);
    divided *= early;
    Plan& plan = add_round(level.team);
    plan.reducer = reducer.dividing_by(early);
    for (size_t member = 0; member < level.team.size(); ++member) {
      plan.routes[member].terms = carried_by(member, level, all);
    }
    plan.own = plan.result = all = carried_by(level.self, level, all);
  }
  return divided;
}

void Planner::fall(Levels levels, const Cursor& all) {
  for (size_t depth = levels.size(); depth-- > 0;) {
    const Level& level = levels[depth];
    const Cursor shared = carried(levels.first(depth), all);
    Plan& plan = add_round(level.team);
    for (size_t member = 0; member < level.team.size(); ++member) {
      plan.routes[member].data = carried_by(level.self, level, shared);
      plan.routes[member].landing = carried_by(member, level, shared);
    }
  }
}

// Up the last levels and down again. `divisor` is what an average has yet to be divided by, and
// floats travel as `wire`, if there is one.
void Planner::cross(Levels levels, const Cursor& all, const Reducer& reducer, double divisor,
                    const DType* wire) {
  if (wire != nullptr) {
    const Reducer short_reducer(*wire, reducer.op());
    const std::optional<Codec>& codec = short_reducer.codec();
    const Cursor packed = scratch(0, codec ? codec->bytes_for(all.remaining() / sizeof(float)) : 0);
    add_conversion(all, packed, codec, true);
    cross(levels, packed, short_reducer, divisor, nullptr);
    return add_conversion(packed, all, codec, false);
  }
  const Level& last = levels.back();
  const Levels below = last.top ? levels.first(levels.size() - 1) : levels;
  divisor /= rise(below, all, reducer);
  if (last.top) direct_allreduce(last.team, carried(below, all), reducer.dividing_by(divisor));
  fall(below, all);
}

}  // namespace pgsdk
