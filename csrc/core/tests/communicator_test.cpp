// Real communicators on real links, with a thread or more for each rank.
#include "core/runtime/communicator.h"

#include <future>
#include <latch>

#include "core/tests/call.h"
#include "core/tests/wiring.h"

namespace pgsdk::test {
namespace {

using Group = std::vector<std::shared_ptr<Communicator>>;

Group make_group(Random& random, int size) {
  Group group;
  for (Links& links :
       random.one_in(3) ? mesh_of(Medium::kShm, size, size) : random_mesh(random, size)) {
    const Membership membership{static_cast<int>(group.size()), size};
    const auto take = [&] { return std::move(links); };
    group.push_back(Communicator::create("test", membership, take,
                                         {random.one_in(2), random.pick<size_t>({0, 2})}));
  }
  return group;
}

// By rank.
std::vector<Calls> random_scripts(Random& random, int size, int count) {
  std::vector<Calls> scripts(size);
  while (count-- > 0) {
    const int most = random.pick({4, 4, 300, 6000});
    if (random.one_in(3)) {
      const int from = random.below(size);
      const int to = (from + random.between(1, size - 1)) % size;
      const Calls pair = random_transfer(random, size, from, to, 0, random_shape(random, 4 * most));
      scripts[from].push_back(pair[0]);
      scripts[to].push_back(pair[1]);
    } else {
      const Calls calls = random_collective(random, size, most / size);
      for (int rank = 0; rank < size; ++rank) scripts[rank].push_back(calls[rank]);
    }
  }
  return scripts;
}

// False if the group refused it.
bool submit(Communicator& communicator, Call& call) {
  try {
    communicator.submit(call.operation);
  } catch (const Failure& failure) {
    call.retire(std::make_shared<const Failure>(failure));
    return false;
  }
  return true;
}

SharedFailure wait(Communicator& communicator, Call& call, std::optional<Duration> timeout = {}) {
  if (!call.retired) {
    communicator.wait(*call.operation, timeout, nullptr);
    CHECK(call.operation->done());
    call.retire(call.operation->failure());
  }
  return call.failure;
}

SharedFailure run(Communicator& communicator, Call& call, std::optional<Duration> timeout = {}) {
  submit(communicator, call);
  return wait(communicator, call, timeout);
}

class Callback final : public Attachment {
 public:
  explicit Callback(std::function<void()> body) : body_(std::move(body)) {}
  void notify(const SharedFailure& /*failure*/) override { body_(); }

 private:
  std::function<void()> body_;
};

// Submits, and calls `then` once the operation has ended.
void submit_watched(Communicator& communicator, Call& call, const std::function<void()>& then) {
  call.operation->attachment = std::make_unique<Callback>(then);
  communicator.submit(call.operation);
  if (!communicator.watch(*call.operation)) then();
}

// Returns once the waiter has had time to fall asleep, which is when it first checks for Ctrl-C.
std::future<SharedFailure> sleeping_waiter(Communicator& communicator, Call& call) {
  const auto asleep = std::make_shared<std::latch>(1);
  communicator.submit(call.operation);
  auto outcome = std::async(std::launch::async, [&, asleep] {
    communicator.wait(*call.operation, {}, [&] {
      if (!asleep->try_wait()) asleep->count_down();
    });
    return wait(communicator, call);
  });
  asleep->wait();
  return outcome;
}

TEST(calls_waits_and_polls_give_right_results, 15) {
  const int size = random.between(2, 4);
  const Group group = make_group(random, size);
  const std::vector<Calls> scripts = random_scripts(random, size, 25);
  const uint64_t seed = random.bits();
  on_threads(size, [&](int rank) {
    Random habits(seed + rank);
    for (const auto& call : scripts[rank]) {
      CHECK(submit(*group[rank], *call), call->failure->what());
      if (habits.one_in(2)) continue;
      if (habits.one_in(3)) {
        while (!group[rank]->poll(*call->operation)) std::this_thread::yield();
      }
      check_success(wait(*group[rank], *call));
    }
    // Peers that are not done yet must lose nothing by it.
    group[rank]->close({}, nullptr);
    for (const auto& call : scripts[rank]) check_success(wait(*group[rank], *call));
  });
}

// Only the progress threads run, and they do sleep: a lost wake-up ends in a deadline.
TEST(work_ends_with_nobody_waiting, 15) {
  const int size = random.between(2, 4);
  const Group group = make_group(random, size);
  const std::vector<Calls> scripts = random_scripts(random, size, 20);
  for (int rank = 0; rank < size; ++rank) {
    for (const auto& call : scripts[rank]) group[rank]->submit(call->operation);
  }
  for (const Calls& script : scripts) {
    for (const auto& call : script) {
      while (!call->operation->done()) std::this_thread::sleep_for(200us);
      call->retire(call->operation->failure());
      check_success(call->failure);
    }
  }
}

TEST(many_threads_may_wait_on_one_communicator, 8) {
  constexpr int kWaiters = 4;
  const Group group = make_group(random, 2);
  const std::vector<Calls> scripts = random_scripts(random, 2, 24);
  std::latch issued[] = {std::latch(1), std::latch(1)};
  on_threads(2 * kWaiters, [&](int index) {
    const int rank = index % 2;
    if (index < 2) {
      for (const auto& call : scripts[rank]) group[rank]->submit(call->operation);
      issued[rank].count_down();
    }
    issued[rank].wait();
    for (size_t i = 0; i < scripts[rank].size(); ++i) {
      group[rank]->wait(*scripts[rank][i]->operation, {}, nullptr);
      if (std::cmp_equal(i % kWaiters, index / 2)) {
        check_success(wait(*group[rank], *scripts[rank][i]));
      }
    }
  });
}

TEST(each_watcher_is_told_once_before_close_returns, 10) {
  const Group group = make_group(random, 3);
  const std::vector<Calls> scripts = random_scripts(random, 3, 15);
  on_threads(3, [&](int rank) {
    for (const auto& call : scripts[rank]) {
      submit_watched(*group[rank], *call, [&call] { call->retire(call->operation->failure()); });
    }
    group[rank]->close({}, nullptr);
    for (const auto& call : scripts[rank]) CHECK(call->retired && !call->failure);
  });
}

TEST(a_callback_may_wait_for_the_callback_of_work_that_it_issues, 10) {
  const Group group = make_group(random, 2);
  const Calls outer = random_collective(random, 2, 50);
  const Calls inner = random_collective(random, 2, 50);
  std::promise<void> inner_told, outer_told;
  submit_watched(*group[0], *outer[0], [&] {
    submit_watched(*group[0], *inner[0], [&] { inner_told.set_value(); });
    inner_told.get_future().wait();
    outer_told.set_value();
  });
  check_success(run(*group[1], *outer[1]));
  check_success(run(*group[1], *inner[1]));
  CHECK(outer_told.get_future().wait_for(30s) == std::future_status::ready);
  check_success(wait(*group[0], *inner[0]));
  group[0]->close({}, nullptr);
}

TEST(abort_close_and_drop_wake_sleeping_waiters_everywhere, 9) {
  Group group = make_group(random, 3);
  const Calls calls = random_collective(random, 3, 50);
  auto first = sleeping_waiter(*group[0], *calls[0]);
  auto second = sleeping_waiter(*group[1], *calls[1]);
  const int how = random.below(4);
  if (how == 0) group[0]->abort("gave up");
  if (how == 1) group[0]->close(0s, nullptr);
  if (how == 2) group[2]->close({}, nullptr);
  if (how == 3) group[2].reset();
  for (const SharedFailure& failure : {first.get(), second.get()}) {
    check_failure(failure, how == 2 ? Cause::kPeer : Cause::kAborted, {how < 2 ? 0 : 2});
  }
}

TEST(abort_and_close_may_race_with_work_and_each_other, 25) {
  const int size = random.between(2, 3);
  const Group group = make_group(random, size);
  const std::vector<Calls> scripts = random_scripts(random, size, 12);
  const size_t trigger = random.below(scripts[0].size());
  const bool aborts = random.one_in(2);
  std::latch go(1);
  on_threads(size + 2, [&](int rank) {
    if (rank >= size) {
      go.wait();
      if (aborts) group[0]->abort("gave up");
      return group[0]->close(aborts ? 0s : 60s, nullptr);
    }
    for (size_t i = 0; i < scripts[rank].size(); ++i) {
      if (rank == 0 && i == trigger) go.count_down();
      const SharedFailure failure = run(*group[rank], *scripts[rank][i]);
      if (!failure || (rank == 0 && failure->cause() == Cause::kClosed)) continue;
      CHECK(failure->ranks() == Ranks{0} && failure->cause() != Cause::kDeadline, failure->what());
    }
  });
  for (int rank = 0; rank < size; ++rank) {
    group[rank]->close({}, nullptr);
    for (const auto& call : scripts[rank]) {
      for (const Tensor& tensor : call->tensors) CHECK(tensor.untouched());
    }
  }
  check_failure(run(*group[0], *random_collective(random, size, 4)[0]), Cause::kClosed, {});
}

// Over TCP a peer answers a close by ending its own side, which is no death.
TEST(a_clean_close_fails_nobody, 10) {
  const Group group = make_group(random, 3);
  for (const auto& closing : group) {
    closing->close({}, nullptr);
    for (const auto& communicator : group) check_success(communicator->failure());
  }
}

TEST(links_that_just_end_are_a_death, 10) {
  std::vector<Links> mesh = random_mesh(random, 3);
  const Calls calls = random_collective(random, 3, 3000);
  Group group;
  for (const int rank : {0, 1}) {
    const auto take = [&] { return std::move(mesh[rank]); };
    group.push_back(Communicator::create("test", {rank, 3}, take, {}));
    group[rank]->submit(calls[rank]->operation);
  }
  mesh[2].clear();
  for (const int rank : {0, 1}) {
    check_failure(wait(*group[rank], *calls[rank]), Cause::kPeer, {2}, "died");
  }
}

TEST(deadlines_are_kept_with_and_without_a_waiter, 6) {
  const Group group = make_group(random, 2);
  const Calls pair = random_transfer(random, 2, 1, 0, 0, {4});
  check_failure(run(*group[0], *pair[1], 2ms), Cause::kDeadline, {1}, "withdrawn");
  Call& call = *pair[0];
  call.collective({0, 2}).barrier();
  if (random.one_in(2)) {
    check_failure(run(*group[0], call, 2ms), Cause::kDeadline, {1});
    return;
  }
  call.operation->timeout = 30ms;
  std::promise<void> told;
  submit_watched(*group[0], call, [&] { told.set_value(); });
  CHECK(told.get_future().wait_for(30s) == std::future_status::ready);
  check_failure(call.operation->failure(), Cause::kDeadline, {1});
  group[0]->close({}, nullptr);
}

TEST(close_outwaits_a_blocked_callback_only_until_a_limit_or_an_interrupt, 3) {
  const Group group = make_group(random, 2);
  const Calls calls = random_collective(random, 2, 50);
  const int how = random.below(3);
  if (how == 0) calls[0]->operation->timeout = 1s;
  const auto entered = std::make_shared<std::latch>(1);
  const auto released = std::make_shared<std::latch>(1);
  submit_watched(*group[0], *calls[0], [=] { entered->count_down(), released->wait(); });
  check_success(run(*group[1], *calls[1]));
  entered->wait();
  group[1]->close({}, nullptr);
  bool interrupted = false;
  try {
    group[0]->close(how == 1 ? std::optional(0s) : std::nullopt, [&] {
      if (how == 2) throw std::range_error("Ctrl-C");
    });
  } catch (const std::range_error&) {
    interrupted = true;
  }
  CHECK(interrupted == (how == 2));
  released->count_down();
}

// Each seed lets a few allocations fail, at some point of a group's life.
TEST(running_out_of_memory_ends_every_operation_and_never_the_process, 150) {
  const int size = random.between(2, 3);
  const Group group = make_group(random, size);
  const std::vector<Calls> scripts = random_scripts(random, size, 6);
  std::atomic<int> untold = 0;
  const FailingAllocations failing(random.below(random.pick({30, 400})), random.pick({1, 1, 4}));
  on_threads(size, [&](int rank) {
    Communicator& own = *group[rank];
    // A call that throws was not made, so the peers must be told to stop waiting for it.
    const auto attempt = [&](const auto& call) {
      if (FailingAllocations::survived(call)) return true;
      own.abort("gave up");
      return false;
    };
    for (const auto& call : scripts[rank]) {
      call->operation->timeout = 100ms;
      call->operation->attachment = std::make_unique<Callback>([&] { --untold; });
      if (!attempt([&] { own.submit(call->operation); })) break;
      attempt([&] { untold += own.watch(*call->operation) ? 1 : 0; });
      while (!attempt([&] { own.wait(*call->operation, {}, nullptr); })) {
      }
      call->retire(call->operation->failure());
    }
    attempt([&] { own.vote_to_shrink(0, 100ms, nullptr); });
    while (!attempt([&] { own.close(0s, nullptr); })) {
    }
  });
  while (untold > 0) std::this_thread::sleep_for(1ms);
}

TEST(an_interrupted_wait_leaves_the_work_pending, 3) {
  const Group group = make_group(random, 2);
  const Calls calls = random_collective(random, 2, 50);
  group[0]->submit(calls[0]->operation);
  try {
    group[0]->wait(*calls[0]->operation, {}, [] { throw std::range_error("Ctrl-C"); });
  } catch (const std::range_error&) {
    check_success(run(*group[1], *calls[1]));
  }
  CHECK(calls[1]->retired);
  check_success(wait(*group[0], *calls[0]));
}

}  // namespace
}  // namespace pgsdk::test
