#include "core/collectives/algorithms/algorithms.h"

namespace pgsdk::algorithms {

// Each rank sends straight to the root: an alltoall in which all other pieces are empty.
bool direct_gather(Planner& planner, const Part& part) { return direct_alltoall(planner, part); }

}  // namespace pgsdk::algorithms
