#include "core/collectives/schedule.h"

#include <algorithm>

#include "core/collectives/algorithms/algorithms.h"

namespace pgsdk {

void Schedule::start(const Collective& collective) {
  fingerprint_ = collective.fingerprint();
  fingerprint_.digest += collective.sequence;
  in_one_shot_ = one_shot_ && one_shot_->start(collective, fingerprint_) ? &*one_shot_ : nullptr;
  if (in_one_shot_ != nullptr) return;
  kind_ = collective.kind();
  unplanned_ = collective.parts();
  planner_.root = collective.root();
  planner_.planned = 0;
  planner_.checked = false;
  start_stage();
}

// The first stage always compares the ranks' calls, in a barrier if the algorithm cannot.
void Schedule::plan_stage() {
  if (unplanned_.empty()) return algorithms::barrier(planner_);
  const algorithms::Choice choice = algorithms::select(planner_, kind_, unplanned_.front());
  if (!planner_.checked && !choice.carries_fingerprints)
    return algorithms::add_tree_rounds(planner_, {}, nullptr);
  if (!choice.plan(planner_, unplanned_.front())) return;
  unplanned_ = unplanned_.subspan(1);
  planner_.planned = 0;
}

// Returns false if no stage is left.
bool Schedule::start_stage() {
  planner_.clear_rounds();
  while (!planner_.has_round(Track::kMain) && !planner_.has_round(Track::kSide)) {
    if (planner_.checked && unplanned_.empty()) return false;
    plan_stage();
    planner_.checked = true;
  }
  start_round(main_, Track::kMain);
  start_round(side_, Track::kSide);
  return true;
}

void Schedule::start_round(Runner& runner, Track track) {
  runner.running = planner_.has_round(track);
  if (runner.running) runner.exchange.start(planner_.next_round(track), fingerprint_);
}

// Returns kDone once the track has no rounds left in this stage.
Progress Schedule::step(Runner& runner, Track track) {
  if (!runner.running) return Progress::kDone;
  const Progress step = runner.exchange.step();
  if (step != Progress::kDone) return step;
  fingerprint_.balance = runner.exchange.balance();
  start_round(runner, track);
  return runner.running ? Progress::kMoved : step;
}

Progress Schedule::step_rounds() {
  using enum Progress;
  Progress both = step(main_, Track::kMain);
  // The side track runs only after the calls have been compared, so it finds no mismatch.
  const Progress side = step(side_, Track::kSide);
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
