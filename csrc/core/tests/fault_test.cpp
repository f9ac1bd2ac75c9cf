// Ranks that die, abort, close, freeze or come late, and links that break.
#include "core/tests/simulator.h"
#include "core/tests/wiring.h"

namespace pgsdk::test {
namespace {

// A group in the middle of random work, and the rank that something will happen to.
struct Busy {
  explicit Busy(Random& random) : Busy(random, random.between(2, 6)) {}
  Busy(Random& random, int size, const Ranks& hosts = {})
      : size(size), victim(random.below(size)), sim(random, size, hosts) {
    sim.issue_workload(size > 16 ? 0 : 8, 150);
    sim.run(random.below(random.pick({5, 50, 500})));
    // The victim never gets to this one.
    last = random_collective(random, size, 20, Kind::kAllreduce);
    for (int rank = 0; rank < size; ++rank) {
      if (rank != victim) sim.issue(rank, last[rank]);
    }
  }

  void check_others_fail(Cause cause, const std::string& words) {
    for (int rank = 0; rank < size; ++rank) {
      if (rank == victim) continue;
      check_failure(last[rank]->failure, cause, {victim}, words);
      for (const auto& call : sim.calls(rank)) {
        if (call->failure) check_failure(call->failure, cause, {victim}, words);
      }
    }
  }

  // Programs close a group when it fails, and that must not shift the blame.
  void close_some(Random& random) {
    for (int rank = 0; rank < size; ++rank) {
      if (random.one_in(2)) sim.close_on_failure(rank);
    }
  }

  int size;
  int victim;
  Simulator sim;
  Calls last;
};

TEST(a_death_is_named_at_once_by_every_survivor, 150) {
  Busy group(random);
  group.close_some(random);
  group.sim.kill(group.victim);
  group.sim.settle();
  group.check_others_fail(Cause::kPeer, "died");
  CHECK(group.sim.elapsed() < 1s);
}

TEST(a_death_among_256_is_named, 1) {
  Busy group(random, 256);
  group.sim.kill(group.victim);
  group.sim.settle();
  group.check_others_fail(Cause::kPeer, "died");
}

TEST(an_idle_group_notices_a_death, 10) {
  Simulator sim(random, 3);
  sim.kill(1);
  sim.settle();
  for (const int rank : {0, 2}) check_failure(sim.engine(rank).failure(), Cause::kPeer, {1});
}

TEST(an_abort_reaches_every_rank, 150) {
  Busy group(random);
  group.close_some(random);
  group.sim.engine(group.victim).abort("gave up");
  group.sim.settle();
  group.check_others_fail(Cause::kAborted, "gave up");
  CHECK(group.sim.elapsed() < 1s);
}

TEST(an_abort_is_not_mistaken_for_a_close_behind_unread_messages, 40) {
  Simulator sim(random, 2);
  sim.cable(0, 1).capacity = 16;
  const Calls pair = random_transfer(random, 2, 1, 0, 0, {40000});
  sim.issue(0, pair[1]);
  sim.run_until_quiet();
  sim.freeze(0);
  sim.issue(1, pair[0]);
  sim.run_until_quiet();
  sim.engine(1).abort("gave up");
  sim.close(1);
  sim.run_until_quiet();
  sim.engine(0).check_peers(sim.now());
  sim.freeze(0, false);
  sim.settle();
  check_failure(pair[1]->failure, Cause::kAborted, {1}, "gave up");
}

TEST(a_frozen_rank_is_named_on_time, 100) {
  Busy group(random);
  group.sim.freeze(group.victim);
  group.sim.settle();
  for (int rank = 0; rank < group.size; ++rank) {
    if (rank == group.victim) continue;
    check_failure(group.last[rank]->failure, Cause::kDeadline, {group.victim}, "did not answer");
  }
  CHECK(group.sim.elapsed() >= 60s && group.sim.elapsed() < 61s);
  // When it wakes, it writes to nobody's tensors and learns what happened.
  group.sim.freeze(group.victim, false);
  group.sim.settle();
  CHECK(group.sim.engine(group.victim).failure());
}

TEST(a_late_rank_is_named_on_time, 60) {
  Busy group(random);
  group.sim.settle();
  group.check_others_fail(Cause::kDeadline, "had not called it");
  check_failure(group.sim.engine(group.victim).failure(), Cause::kDeadline, {group.victim});
  CHECK(group.sim.elapsed() >= 60s && group.sim.elapsed() < 61s);
}

TEST(a_rank_that_waits_for_the_late_one_is_not_blamed, 20) {
  Simulator sim(random, 3);
  const auto barrier = random_collective(random, 3, 1, Kind::kBarrier)[0];
  barrier->operation->timeout = 1s;
  sim.issue(0, barrier);
  sim.issue(1, random_transfer(random, 3, 2, 1, 0, {1})[1]);
  sim.settle();
  check_failure(barrier->failure, Cause::kDeadline, {2});
}

TEST(a_send_that_nobody_receives_names_its_receiver, 10) {
  Simulator sim(random, 3);
  const auto send = random_transfer(random, 3, 0, 2, 0, {40000})[0];
  sim.issue(0, send);
  sim.settle();
  check_failure(send->failure, Cause::kDeadline, {2}, "did not do its part");
}

TEST(a_broken_link_is_blamed_on_one_of_its_ends, 120) {
  // Only a link between hosts can fall silent.
  const bool silently = random.one_in(2);
  Busy group(random, random.between(2, 6), silently ? Ranks{0, 1, 2, 3, 4, 5} : Ranks());
  const int other = (group.victim + random.between(1, group.size - 1)) % group.size;
  Cable& cable = group.sim.cable(group.victim, other);
  silently ? void(cable.silent = true) : cable.cut(true);
  group.sim.issue(group.victim, group.last[group.victim]);
  group.sim.settle();
  for (int rank = 0; rank < group.size; ++rank) {
    const SharedFailure& failure = group.sim.engine(rank).failure();
    CHECK(failure && !failure->ranks().empty());
    const int blamed = failure->ranks()[0] == other ? other : group.victim;
    check_failure(failure, silently ? Cause::kDeadline : Cause::kPeer, {blamed});
  }
  CHECK(group.sim.elapsed() < (silently ? 62s : 1s));
}

TEST(ranks_may_close_as_soon_as_they_have_issued_their_work, 120) {
  const int size = random.between(1, 6);
  Simulator sim(random, size);
  sim.issue_workload(random.below(10), 300);
  for (int rank = 0; rank < size; ++rank) sim.close(rank);
  sim.settle();
  sim.check_all_succeeded();
  for (int rank = 0; rank < size; ++rank) CHECK(sim.gone(rank));
}

TEST(a_rank_that_closes_instead_of_calling_is_named_at_once, 100) {
  Busy group(random);
  group.sim.close(group.victim);
  group.sim.settle();
  group.check_others_fail(Cause::kPeer, "closed the group");
  CHECK(group.sim.elapsed() < 1s);
}

TEST(a_transfer_with_a_rank_that_closes_fails_at_once, 100) {
  Simulator sim(random, 2);
  const bool sending = random.one_in(2);
  const Calls pair = random_transfer(random, 2, sending ? 0 : 1, sending ? 1 : 0, 0,
                                     {sending ? 33000 : 1}, random.one_in(2));
  const bool closes_first = random.one_in(2);
  if (closes_first) sim.close(1);
  sim.run(random.below(40));
  sim.issue(0, pair[sending ? 0 : 1]);
  sim.run(random.below(40));
  sim.close(1);
  sim.settle();
  check_failure(sim.calls(0)[0]->failure, Cause::kPeer, {1}, "closed the group");
  CHECK(sim.elapsed() < 1s);
}

TEST(a_peer_that_answers_no_heartbeat_is_named_ahead_of_the_deadline, 4) {
  std::vector<Links> mesh = random_mesh(random, 2);
  Engine engine("test", 0, std::move(mesh[0]), {1s, true});
  Call call;
  call.collective({0, 2}).barrier().timeout = 1h;
  TimePoint now{};
  engine.submit(call.operation, now);
  for (; now < TimePoint(2s) && !call.operation->done(); now += 50ms) engine.check_peers(now);
  CHECK(call.operation->done() && now >= TimePoint(1s));
  check_failure(call.operation->failure(), Cause::kDeadline, {1}, "heartbeat");
}

TEST(a_deadline_outlasts_any_allocation_that_fails_as_it_passes, 1) {
  for (int skipped = 0; skipped < 60; ++skipped) {
    std::vector<Links> mesh = random_mesh(random, 2);
    Engine engine("test", 0, std::move(mesh[0]));
    const auto vote = std::make_shared<Vote>(Membership{0, 2}, true, false);
    vote->timeout = 1s;
    engine.submit(vote, {});
    {
      const FailingAllocations failing(skipped, 1);
      FailingAllocations::survived([&] { engine.check_peers(TimePoint(2s)); });
    }
    engine.check_peers(TimePoint(3s));
    CHECK(vote->done(), "after " + std::to_string(skipped) + " allocations");
  }
}

}  // namespace
}  // namespace pgsdk::test
