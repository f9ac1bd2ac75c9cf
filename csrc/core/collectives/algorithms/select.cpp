// Chooses the algorithm of each collective, from the size of its data and the topology.
//
// In a flat group every collective is one direct round. In any other group, every collective starts
// with the rounds of a barrier. So ranks whose calls differ still exchange their fingerprints,
// and the later rounds open only the links that they need.
#include "core/collectives/algorithms/algorithms.h"

namespace pgsdk::algorithms {
namespace {

// Up to this size, an allreduce in a group that is not flat travels in the rounds of the barrier.
constexpr size_t kMaxTreeBytes = 8 * kKiB;

Choice select_allreduce(const Planner& planner, const Part& part) {
  const bool small = part.result.remaining() <= kMaxTreeBytes;
  const bool compressed = part.wire != nullptr && planner.topology().spans_hosts() && !small;
  if (planner.flat() && !compressed) return {direct_allreduce, true};
  return small ? Choice{tree_allreduce, true} : Choice{hierarchical_allreduce, false};
}

}  // namespace

Choice select(const Planner& planner, CallKind kind, const Part& part) {
  const bool flat = planner.flat();
  const bool hierarchical = planner.topology().hierarchical();
  switch (kind) {
    case CallKind::kAllreduce:
      return select_allreduce(planner, part);
    case CallKind::kBroadcast:
      return {flat ? direct_broadcast : hierarchical_broadcast, flat};
    case CallKind::kReduce:
      return {hierarchical ? hierarchical_reduce : direct_reduce, flat};
    case CallKind::kAllgather:
      return {hierarchical ? hierarchical_allgather : direct_allgather, flat};
    case CallKind::kReduceScatter:
      return {hierarchical ? hierarchical_reduce_scatter : direct_reduce_scatter, flat};
    case CallKind::kGather:
      return {direct_gather, flat};
    case CallKind::kScatter:
      return {direct_scatter, flat};
    default:
      return {direct_alltoall, flat};
  }
}

}  // namespace pgsdk::algorithms
