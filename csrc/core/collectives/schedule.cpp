#include "core/collectives/schedule.h"

#include <algorithm>

#include "core/collectives/algorithms/algorithms.h"

namespace pgsdk {

Schedule::Schedule(int rank, Topology topology, const Links& links, Workspace& workspace)
    : planner_(rank, std::move(topology)), main_{{links, workspace}}, side_{{links, workspace}} {
  for (const std::vector<int>& team : planner_.topology().segment_teams(rank)) {
    const size_t self = std::ranges::find(team, rank) - team.begin();
    hosts_.emplace_back(team, self, !planner_.topology().spans_hosts(), links, workspace);
  }
  if (planner_.flat() && hosts_.empty()) one_shot_.emplace(rank, links);
}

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

// In a flat group every call starts with a round of all ranks, so they can meet in their segment
// whatever they call. It opens only after calls have been compared, so that all know to open it.
HostSegment::State Schedule::comparing_segment() const {
  const bool has_one = planner_.flat() && !hosts_.empty();
  return has_one ? hosts_.front().segment().state() : HostSegment::State::kUnavailable;
}

// The first stage always compares the ranks' calls, in a barrier if the algorithm cannot.
void Schedule::plan_stage() {
  if (unplanned_.empty()) return algorithms::barrier(planner_);
  const algorithms::Choice choice = algorithms::select(planner_, kind_, unplanned_.front());
  const bool unopened = comparing_segment() == HostSegment::State::kClosed;
  if (!planner_.checked && (!choice.carries_fingerprints || unopened)) {
    return algorithms::add_tree_rounds(planner_, {}, nullptr);
  }
  if (!choice.plan(planner_, unplanned_.front())) return;
  unplanned_ = unplanned_.subspan(1);
  planner_.planned = 0;
}

// Returns false if no stage is left.
bool Schedule::start_stage() {
  planner_.clear_rounds();
  while (!planner_.has_round(Track::kMain) && !planner_.has_round(Track::kSide)) {
    if (planner_.checked && unplanned_.empty()) return false;
    comparing_ = !planner_.checked;
    plan_stage();
    planner_.checked = true;
  }
  start_round(main_, Track::kMain);
  start_round(side_, Track::kSide);
  return true;
}

void Schedule::start_round(Runner& runner, Track track) {
  runner.plan = planner_.has_round(track) ? &planner_.next_round(track) : nullptr;
  runner.host = nullptr;
  if (runner.plan == nullptr) return;
  runner.plan->clear_own_edge();
  const bool may_use_segment =
      comparing_ ? comparing_segment() == HostSegment::State::kOpen : track == Track::kMain;
  for (HostExchange& host : hosts_) {
    if (!may_use_segment || !host.takes(*runner.plan)) continue;
    runner.host = &host;
    return host.start(*runner.plan, fingerprint_);
  }
  runner.exchange.start(*runner.plan, fingerprint_);
}

// Returns kDone once the track has no rounds left in this stage.
Progress Schedule::step(Runner& runner, Track track) {
  if (runner.plan == nullptr) return Progress::kDone;
  const Progress step = runner.host != nullptr ? runner.host->step() : runner.exchange.step();
  if (step == Progress::kDeclined) {
    runner.plan->skip_fingerprints();
    runner.host = nullptr;
    runner.exchange.start(*runner.plan, fingerprint_);
    return Progress::kMoved;
  }
  if (step != Progress::kDone) return step;
  if (runner.host == nullptr) fingerprint_.balance = runner.exchange.balance();
  start_round(runner, track);
  return runner.plan != nullptr ? Progress::kMoved : step;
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
  if (const HostSegment* shared = segment()) {
    shared->add_awaited(peers);
  } else if (main_.plan != nullptr) {
    main_.exchange.add_awaited(peers);
  }
  if (side_.plan != nullptr) side_.exchange.add_awaited(peers);
  std::ranges::sort(peers);
  return peers;
}

}  // namespace pgsdk
