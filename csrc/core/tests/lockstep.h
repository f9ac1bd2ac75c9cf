// Runs the real planner and exchange of many ranks, with every message taking one tick. It has no
// faults and no engine, so it reaches thousands of ranks, and counts what they send.
#pragma once

#include <vector>

#include "core/collectives/schedule.h"

namespace pgsdk::test {

struct Traffic {
  int rounds = 0;  // message delays until the last rank is done
  // Of the rank that has the most.
  size_t bytes = 0;
  size_t links = 0;
  std::vector<size_t> bytes_leaving;  // by host
};

// `calls` has one for each rank.
Traffic run_in_lockstep(const Topology& topology, const std::vector<Collective*>& calls);

}  // namespace pgsdk::test
