#include "core/collectives/algorithms/algorithms.h"

namespace pgsdk::algorithms {

// Every piece has one sender and one receiver, so a relay could save no bytes.
bool direct_alltoall(Planner& planner, const Part& part) {
  Plan& plan = planner.add_round(planner.everyone());
  plan.own = part.own;
  plan.result = part.result;
  for (Edge& edge : plan.edges) {
    edge.data = part.sent[edge.peer].bytes;
    edge.destination = part.expected[edge.peer].bytes;
  }
  return true;
}

}  // namespace pgsdk::algorithms
