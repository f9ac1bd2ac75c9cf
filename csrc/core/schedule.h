#pragma once

#include <vector>

#include "core/collective.h"
#include "core/exchange.h"
#include "core/planner.h"

namespace pgsdk {

// Runs one collective at a time, round after round. Not thread-safe.
class Schedule {
 public:
  Schedule(int rank, Topology topology, const Links& links)
      : planner_(rank, std::move(topology)), exchange_(links) {}

  const Topology& topology() const { return planner_.topology(); }
  // `collective` must live until it is done, or another is started.
  void start(const Collective& collective);
  // Moves a chunk or so for each peer. Throws ProtocolError.
  Exchange::Step step();
  // The peers that the present round waits for.
  std::vector<int> awaited() const { return exchange_.awaited(); }

 private:
  Planner planner_;
  Exchange exchange_;
  Greeting greeting_;
};

inline void Schedule::start(const Collective& collective) {
  greeting_ = collective.greeting();
  greeting_.digest += collective.sequence;
  planner_.start(collective);
  exchange_.start(*planner_.next(), greeting_);
}

inline Exchange::Step Schedule::step() {
  const Exchange::Step step = exchange_.step();
  if (step != Exchange::Step::kDone) return step;
  Plan* next = planner_.next();
  if (next == nullptr) return step;
  greeting_.balance = exchange_.balance();
  exchange_.start(*next, greeting_);
  return Exchange::Step::kMoved;
}

}  // namespace pgsdk
