#include "core/collectives/schedule.h"

#include <algorithm>

namespace pgsdk {

void Schedule::start(const Collective& collective) {
  greeting_ = collective.greeting();
  greeting_.digest += collective.sequence;
  in_one_shot_ = one_shot_ && one_shot_->start(collective, greeting_) ? &*one_shot_ : nullptr;
  if (in_one_shot_ != nullptr) return;
  planner_.start(collective);
  start_stage();
}

bool Schedule::start_stage() {
  if (!planner_.next_stage()) return false;
  start_round(main_, Track::kMain);
  start_round(side_, Track::kSide);
  return true;
}

void Schedule::start_round(Runner& runner, Track track) {
  runner.running = planner_.has_round(track);
  if (runner.running) runner.exchange.start(planner_.next_round(track), greeting_);
}

// Done once the track has no rounds left in this stage.
Exchange::Step Schedule::step(Runner& runner, Track track) {
  if (!runner.running) return Exchange::Step::kDone;
  const Exchange::Step step = runner.exchange.step();
  if (step != Exchange::Step::kDone) return step;
  greeting_.balance = runner.exchange.balance();
  start_round(runner, track);
  return runner.running ? Exchange::Step::kMoved : step;
}

Exchange::Step Schedule::step_rounds() {
  using enum Exchange::Step;
  Exchange::Step both = step(main_, Track::kMain);
  // Its rounds come after the check, and so find no mismatch.
  const Exchange::Step side = step(side_, Track::kSide);
  if (both == kDone || (both == kBlocked && side == kMoved)) both = side;
  return both == kDone && start_stage() ? kMoved : both;
}

std::vector<int> Schedule::awaited() const {
  std::vector<int> peers;
  if (in_one_shot_ != nullptr) peers = in_one_shot_->awaited();
  if (main_.running) main_.exchange.add_awaited(peers);
  if (side_.running) side_.exchange.add_awaited(peers);
  std::ranges::sort(peers);
  return peers;
}

}  // namespace pgsdk
