// Runs the real planner and exchange of many ranks, on links with the real frame sizes, with every
// message taking one tick. It has no faults and no engine, so it reaches 1,024 ranks. It counts
// what they send, and works out from that how long a cluster would take. Hosts have no
// segments here, so that all bytes pass through the links that count them.
#pragma once

#include <vector>

#include "core/collectives/schedule.h"

namespace pgsdk::test {

struct Traffic {
  int rounds = 0;  // message delays until the last rank is done
  // Of the rank that has the most.
  size_t bytes = 0;
  size_t bytes_copied = 0;  // A chunk in the outbox counts once, however many peers read it.
  size_t links = 0;
  std::vector<size_t> bytes_leaving;  // by host
  size_t bytes_between_numa_nodes = 0;
  size_t largest_shared_frame = 0;
  size_t largest_tcp_frame = 0;
  double seconds = 0;
};

// `calls` has one for each rank.
Traffic run_in_lockstep(Topology topology, const std::vector<Collective*>& calls);

}  // namespace pgsdk::test
