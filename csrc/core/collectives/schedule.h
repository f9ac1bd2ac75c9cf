#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/collectives/collective.h"
#include "core/collectives/exchange.h"
#include "core/collectives/one_shot.h"
#include "core/collectives/planner.h"

namespace pgsdk {

// Runs one collective at a time, stage after stage. Not thread-safe.
class Schedule {
 public:
  Schedule(int rank, Topology topology, const Links& links)
      : planner_(rank, std::move(topology)),
        main_{{links, scratch_.get()}},
        side_{{links, scratch_.get()}} {
    if (planner_.topology().flat()) one_shot_.emplace(rank, links);
  }

  const Topology& topology() const { return planner_.topology(); }
  // `collective` must live until it is done, or another is started.
  void start(const Collective& collective);
  // Moves a chunk or so for each peer. Throws ProtocolError.
  Exchange::Step step() { return in_one_shot_ != nullptr ? in_one_shot_->step() : step_rounds(); }
  // The peers that the present rounds wait for.
  std::vector<int> awaited() const;

 private:
  struct Runner {
    Exchange exchange;
    bool running = false;
  };

  Exchange::Step step_rounds();
  bool start_stage();
  void start_round(Runner& runner, Track track);
  Exchange::Step step(Runner& runner, Track track);

  Planner planner_;
  std::unique_ptr<std::byte[]> scratch_ =
      std::make_unique_for_overwrite<std::byte[]>(Exchange::kScratchBytes);
  Runner main_;
  Runner side_;
  std::optional<OneShot> one_shot_;
  OneShot* in_one_shot_ = nullptr;  // if the present collective takes it
  Greeting greeting_;
};

}  // namespace pgsdk
