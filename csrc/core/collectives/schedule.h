#pragma once

#include <list>
#include <optional>

#include "core/collectives/collective.h"
#include "core/collectives/exchange.h"
#include "core/collectives/host_exchange.h"
#include "core/collectives/one_shot.h"
#include "core/collectives/planner.h"

namespace pgsdk {

// Runs one collective at a time. It has the collective's algorithm plan a stage, runs that stage's
// rounds, and repeats this until the algorithm is done. Not thread-safe.
class Schedule {
 public:
  Schedule(int rank, Topology topology, const Links& links, Workspace& workspace);

  const Topology& topology() const { return planner_.topology(); }
  // `collective` must live until it is done, or until another one is started.
  void start(const Collective& collective);
  // Moves about one chunk for each peer. Throws ProtocolError.
  Progress step() { return in_one_shot_ != nullptr ? in_one_shot_->step() : step_rounds(); }
  // The peers that the running rounds wait for.
  std::vector<int> awaited() const;
  // The segment that the running round goes through, if any.
  HostSegment* segment() const { return main_.host != nullptr ? &main_.host->segment() : nullptr; }
  // Whether `step` can do nothing until a member of that segment posts.
  bool waits_on_segment() const {
    return main_.host != nullptr && side_.plan == nullptr && main_.host->segment().waits();
  }

 private:
  // It runs the rounds of one track.
  struct Runner {
    Exchange exchange;
    Plan* plan = nullptr;          // It is null between stages.
    HostExchange* host = nullptr;  // If this is set, it runs the round in place of `exchange`.
  };

  Progress step_rounds();
  bool start_stage();
  void plan_stage();
  HostSegment::State comparing_segment() const;
  void start_round(Runner& runner, Track track);
  Progress step(Runner& runner, Track track);

  Planner planner_;
  Runner main_;
  Runner side_;
  std::list<HostExchange> hosts_;
  std::optional<OneShot> one_shot_;
  OneShot* in_one_shot_ = nullptr;  // Set if the running collective is small enough for it.
  CallKind kind_ = CallKind::kBarrier;
  std::span<const Collective::Part> unplanned_;
  Fingerprint fingerprint_;
  bool comparing_ = false;  // Whether the running stage compares the ranks' calls.
};

}  // namespace pgsdk
