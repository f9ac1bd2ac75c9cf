#include "core/collectives/algorithms/algorithms.h"

namespace pgsdk::algorithms {

// The root sends straight to each rank: an alltoall in which all other pieces are empty.
bool direct_scatter(Planner& planner, const Part& part) { return direct_alltoall(planner, part); }

}  // namespace pgsdk::algorithms
