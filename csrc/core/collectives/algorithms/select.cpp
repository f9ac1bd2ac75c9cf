// Chooses the algorithm of each collective, from the size of its data and the topology.
//
// In a flat group a collective is one direct round, unless it is large and crosses NUMA nodes. Any
// other collective starts with the rounds of a barrier. So ranks whose calls differ still exchange
// their fingerprints, and the later rounds open only the links that they need.
#include "core/collectives/algorithms/algorithms.h"

namespace pgsdk::algorithms {
namespace {

// Up to this size, an allreduce in a group that is not flat travels in the rounds of the barrier.
constexpr size_t kMaxTreeBytes = 8 * kKiB;
// From this size on, data crosses between a host's NUMA nodes only once. It is an estimate, which
// no machine with several has checked.
constexpr size_t kMinNumaBytes = kMiB;

Choice select_allreduce(const Planner& planner, const Part& part, bool direct) {
  const bool small = part.result.remaining() <= kMaxTreeBytes;
  const bool compressed = part.wire != nullptr && planner.topology().spans_hosts() && !small;
  if (direct && !compressed) return {direct_allreduce, true};
  return small ? Choice{tree_allreduce, true} : Choice{hierarchical_allreduce, false};
}

}  // namespace

Choice select(const Planner& planner, CallKind kind, const Part& part) {
  const Topology& topology = planner.topology();
  const bool flat = planner.flat();
  // The size is the same on all ranks, in the collectives that have a hierarchical algorithm.
  const bool by_numa_node = topology.spans_numa_nodes() && part.bytes >= kMinNumaBytes;
  const bool relayed = topology.hierarchical() || by_numa_node;
  const bool direct = flat && !relayed;
  switch (kind) {
    case CallKind::kAllreduce:
      return select_allreduce(planner, part, direct);
    case CallKind::kBroadcast:
      return {
          relayed || (topology.spans_hosts() && !flat) ? hierarchical_broadcast : direct_broadcast,
          direct};
    case CallKind::kReduce:
      return {relayed ? hierarchical_reduce : direct_reduce, direct};
    case CallKind::kAllgather:
      return {relayed ? hierarchical_allgather : direct_allgather, direct};
    case CallKind::kReduceScatter:
      return {relayed ? hierarchical_reduce_scatter : direct_reduce_scatter, direct};
    case CallKind::kGather:
      return {direct_gather, flat};
    case CallKind::kScatter:
      return {direct_scatter, flat};
    default:
      return {direct_alltoall, flat};
  }
}

}  // namespace pgsdk::algorithms
