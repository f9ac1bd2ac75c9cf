// The algorithms of the collectives. Each is a function in the file of its collective's name, and
// says which bytes go to which peer in each round. None of them knows of links or transports.
#pragma once

#include <bit>

#include "core/collectives/collective.h"
#include "core/collectives/planner.h"

namespace pgsdk::algorithms {

using Part = Collective::Part;

// Plans the next stage of one part of a collective. Returns false while further stages are left.
using Algorithm = bool (*)(Planner& planner, const Part& part);

struct Choice {
  Algorithm plan;
  // Whether its first stage can also compare the ranks' calls. If not, a barrier runs first.
  bool carries_fingerprints;
};

Choice select(const Planner& planner, CallKind kind, const Part& part);

// A direct algorithm has one round, in which each rank sends straight to each peer. A hierarchical
// one lets the data enter or leave each host only once, however many ranks the host has.
bool direct_allreduce(Planner& planner, const Part& part);
bool tree_allreduce(Planner& planner, const Part& part);
bool hierarchical_allreduce(Planner& planner, const Part& part);
bool direct_broadcast(Planner& planner, const Part& part);
bool hierarchical_broadcast(Planner& planner, const Part& part);
bool direct_reduce(Planner& planner, const Part& part);
bool hierarchical_reduce(Planner& planner, const Part& part);
bool direct_allgather(Planner& planner, const Part& part);
bool hierarchical_allgather(Planner& planner, const Part& part);
bool direct_reduce_scatter(Planner& planner, const Part& part);
bool hierarchical_reduce_scatter(Planner& planner, const Part& part);
bool direct_gather(Planner& planner, const Part& part);
bool direct_scatter(Planner& planner, const Part& part);
bool direct_alltoall(Planner& planner, const Part& part);
void barrier(Planner& planner);

// The rounds of a barrier. With a reducer, they also allreduce `data` in place.
void add_tree_rounds(Planner& planner, const Cursor& data, const Reducer* reducer);

// What a partial average is divided by before it is passed on. A sum of narrow floats could
// overflow where their average does not, so it is scaled down by a power of two, which is exact.
inline double early_divisor(const Reducer& reducer, size_t largest_team) {
  return reducer.codec() ? static_cast<double>(std::bit_ceil(largest_team)) : 1;
}

inline const Reducer& reducer_of(const Part& part) {
  return *part.reducer;  // NOLINT(*-unchecked-optional-access): each part of a reduction has one
}

}  // namespace pgsdk::algorithms
