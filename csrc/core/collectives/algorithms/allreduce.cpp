#include <algorithm>

#include "core/collectives/algorithms/algorithms.h"
#include "core/collectives/exchange.h"

namespace pgsdk::algorithms {
namespace {

using Levels = std::span<const Level>;

// Across hosts, a large allreduce is cut into segments, so that the work inside each host overlaps
// with the network. Each segment costs a round trip. These are estimates, which
// `python benchmarks/network.py` has checked but not tuned.
constexpr size_t kMinSegment = 4 * kMiB;
constexpr size_t kMaxSegments = 12;

// Small data is sent whole to every peer, and each rank reduces all of it.
void add_allreduce_round(Planner& planner, std::span<const int> team, const Cursor& data,
                         const Reducer& reducer) {
  Plan& plan = planner.add_round(team);
  plan.reducer = reducer;
  if (!is_sent_whole(data.remaining(), team.size())) return plan.allreduce_in_slices(data);
  plan.own = plan.result = data;
  for (Edge& edge : plan.edges) edge.operands = data;
  plan.result_overwrites_operands = true;
}

Cursor slice_owned_by(size_t member, const Level& level, const Cursor& data) {
  return member < level.owners ? slice_of(data, member, level.owners) : Cursor();
}

// The slice that this rank still owns after a reduce-scatter on each of `levels`.
Cursor slice_owned_after(Levels levels, Cursor data) {
  for (const Level& level : levels) data = slice_owned_by(level.self, level, data);
  return data;
}

// A reduce-scatter in each team, from the bottom. Returns what an average has been divided by.
double reduce_scatter_up(Planner& planner, Levels levels, Cursor data, const Reducer& reducer) {
  double divided = 1;
  for (const Level& level : levels) {
    const double early = early_divisor(reducer, level.largest_team);
    divided *= early;
    Plan& plan = planner.add_round(level.team);
    plan.reducer = reducer.dividing_by(early);
    for (size_t member = 0; member < level.team.size(); ++member) {
      plan.edges[member].operands = slice_owned_by(member, level, data);
    }
    plan.own = plan.result = data = slice_owned_by(level.self, level, data);
  }
  return divided;
}

// An allgather in each team, from the top.
void allgather_down(Planner& planner, Levels levels, const Cursor& data) {
  for (size_t depth = levels.size(); depth-- > 0;) {
    const Level& level = levels[depth];
    const Cursor shared = slice_owned_after(levels.first(depth), data);
    Plan& plan = planner.add_round(level.team);
    for (size_t member = 0; member < level.team.size(); ++member) {
      plan.edges[member].data = slice_owned_by(level.self, level, shared);
      plan.edges[member].destination = slice_owned_by(member, level, shared);
    }
  }
}

// Goes up the topmost levels and down again. `divisor` is what an average has yet to be divided
// by. If `wire` is set, the floats travel in that shorter form.
void allreduce_at_top(Planner& planner, Levels levels, const Cursor& data, const Reducer& reducer,
                      double divisor, const DType* wire) {
  if (wire != nullptr) {
    const Reducer short_reducer(*wire, reducer.op());
    const std::optional<Codec>& codec = short_reducer.codec();
    const size_t bytes = codec ? codec->bytes_for(data.remaining() / sizeof(float)) : 0;
    const Cursor packed = planner.scratch(0, bytes);
    planner.add_conversion(data, packed, codec, true);
    allreduce_at_top(planner, levels, packed, short_reducer, divisor, nullptr);
    return planner.add_conversion(packed, data, codec, false);
  }
  const Level& last = levels.back();
  const Levels below = last.top ? levels.first(levels.size() - 1) : levels;
  divisor /= reduce_scatter_up(planner, below, data, reducer);
  if (last.top) {
    add_allreduce_round(planner, last.team, slice_owned_after(below, data),
                        reducer.dividing_by(divisor));
  }
  allgather_down(planner, below, data);
}

size_t segment_length(const Topology& topology, size_t bytes, const DType* wire) {
  if (const auto codec = wire != nullptr ? Codec::of(wire->element) : std::nullopt) {
    return round_down(codec->floats_in(Planner::kScratchBytes) * sizeof(float), kCacheLine);
  }
  const size_t segments = std::clamp<size_t>(bytes / kMinSegment, 1, kMaxSegments);
  return topology.hierarchical() ? round_up((bytes / segments) + 1, kCacheLine) : bytes;
}

}  // namespace

bool direct_allreduce(Planner& planner, const Part& part) {
  add_allreduce_round(planner, planner.everyone(), part.result, reducer_of(part));
  return true;
}

// Small data travels in the rounds of a barrier. They work on a copy, because the calls are not
// compared until the last round. Narrow floats are copied as float32, and so are rounded only once.
bool tree_allreduce(Planner& planner, const Part& part) {
  const std::optional<Codec>& codec = reducer_of(part).codec();
  const Reducer reducer = reducer_of(part).in_float();
  const size_t bytes = part.result.remaining();
  const Cursor copy = planner.scratch(0, codec ? codec->floats_in(bytes) * sizeof(float) : bytes);
  planner.add_conversion(part.result, copy, codec, false);
  add_tree_rounds(planner, copy, &reducer);
  planner.add_conversion(copy, part.result, codec, true);
  return true;
}

// A reduce-scatter inside each host, an allreduce between hosts, and an allgather inside each host.
// These steps are pipelined: one stage does the first for a new segment, the second for the segment
// before it, and the third for the one before that.
bool hierarchical_allreduce(Planner& planner, const Part& part) {
  const Topology& topology = planner.topology();
  const Reducer& reducer = reducer_of(part);
  const DType* wire = topology.spans_hosts() ? part.wire : nullptr;
  const size_t length = segment_length(topology, part.result.remaining(), wire);
  const size_t offset = planner.next_segment(length);
  const size_t lag = topology.hierarchical() && length < part.result.remaining() ? length : 0;
  const auto segment = [&](size_t behind) {
    return offset < behind ? Cursor() : part.result.slice(offset - behind, length);
  };
  const Levels levels = planner.levels(true);
  const auto first_outer = std::ranges::find_if(
      levels, [](const Level& level) { return level.crosses_hosts || level.top; });
  const Levels inner(levels.begin(), first_outer);
  const Levels outer(first_outer, levels.end());

  const double divisor = topology.size() / reduce_scatter_up(planner, inner, segment(0), reducer);
  // The two tracks share no link: one stays inside this host, and the other leaves it.
  if (lag > 0) planner.track = Track::kSide;
  if (!outer.empty()) {
    allreduce_at_top(planner, outer, slice_owned_after(inner, segment(lag)), reducer, divisor,
                     wire);
  }
  planner.track = Track::kMain;
  allgather_down(planner, inner, segment(2 * lag));
  return planner.planned >= part.result.remaining() + (2 * lag);
}

}  // namespace pgsdk::algorithms
