#pragma once

#include <optional>

#include "core/collectives/collective.h"
#include "core/collectives/exchange.h"
#include "core/collectives/one_shot.h"
#include "core/collectives/planner.h"

namespace pgsdk {

// Runs one collective at a time. It has the collective's algorithm plan a stage, runs that stage's
// rounds, and repeats this until the algorithm is done. Not thread-safe.
class Schedule {
 public:
  Schedule(int rank, Topology topology, const Links& links, Workspace& workspace)
      : planner_(rank, std::move(topology)), main_{{links, workspace}}, side_{{links, workspace}} {
    if (planner_.flat()) one_shot_.emplace(rank, links);
  }

  const Topology& topology() const { return planner_.topology(); }
  // `collective` must live until it is done, or until another one is started.
  void start(const Collective& collective);
  // Moves about one chunk for each peer. Throws ProtocolError.
  Progress step() { return in_one_shot_ != nullptr ? in_one_shot_->step() : step_rounds(); }
  // The peers that the running rounds wait for.
  std::vector<int> awaited() const;

 private:
  struct Runner {
    Exchange exchange;
    bool running = false;
  };

  Progress step_rounds();
  bool start_stage();
  void plan_stage();
  void start_round(Runner& runner, Track track);
  Progress step(Runner& runner, Track track);

  Planner planner_;
  Runner main_;
  Runner side_;
  std::optional<OneShot> one_shot_;
  OneShot* in_one_shot_ = nullptr;  // Set if the running collective is small enough for it.
  CallKind kind_ = CallKind::kBarrier;
  std::span<const Collective::Part> unplanned_;
  Fingerprint fingerprint_;
};

}  // namespace pgsdk
