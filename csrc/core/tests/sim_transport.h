// A transport in memory that delays, splits and drops, on a virtual clock.
#pragma once

#include <list>
#include <map>

#include "core/common/clock.h"
#include "core/tests/runner.h"
#include "core/transport/link.h"

namespace pgsdk::test {

struct Network {
  Random& random;
  TimePoint now{};
  TimePoint busy_until{};  // when all that has happened so far will have arrived
};

// What joins two ranks. Its frame size, capacity and delay are random.
struct Cable {
  explicit Cable(Network& network);

  // Both ends see the connection end. If `lossy`, what is under way may be lost.
  void cut(bool lossy);

  struct Packet {
    Head head;
    std::vector<std::byte> body;
    TimePoint leaves;  // before this, it is lost if its sender ends
    TimePoint arrives;
  };
  struct Wire {
    std::list<Packet> packets;
    TimePoint ends = kNever;
  };

  TimePoint after_delay(TimePoint start);

  Network& network;
  size_t max_body;
  size_t max_bulk;
  size_t capacity;  // in frames
  int most_delay_us;
  // A stream shows its end lane by lane, after the last frame, as TCP does. Otherwise the end
  // shows on `refresh`, with frames still to be read, as in shared memory.
  bool stream;
  bool silent = false;  // drops all that is sent, and tells nobody
  bool broken = false;
  bool local = false;  // passes regions, as a link within a host does
  std::map<uint64_t, std::shared_ptr<const Mapping>> regions;
  Wire wires[2][kLaneCount];  // by the side that sends
};

std::unique_ptr<Transport> make_sim_transport(Cable& cable, int side);

}  // namespace pgsdk::test
