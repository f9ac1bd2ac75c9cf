// Ranks that disagree: all get the error, the odd ones are blamed, and nothing is written.
#include <algorithm>

#include "core/tests/simulator.h"

namespace pgsdk::test {
namespace {

struct Arguments {
  Kind kind = Kind::kAllreduce;
  DType dtype = kFloat32;
  Shape shape{4, 6};
  ReduceOp op = ReduceOp::kSum;
  int root = 0;
  int fused = 1;
};

std::shared_ptr<Call> make_call(Random& random, Membership membership, const Arguments& with) {
  const auto call = std::make_shared<Call>();
  const auto list = [&](int count) {
    Arrays arrays;
    while (count-- > 0) arrays.push_back(call->add(random, with.dtype, with.shape).array());
    return arrays;
  };
  const Arrays narrow = list(with.fused);
  const bool rooted = with.kind == Kind::kGather || with.kind == Kind::kScatter;
  const Arrays wide = list(rooted && membership.rank != with.root ? 0 : membership.size);
  Caller collective = call->collective(membership);
  switch (with.kind) {
    case Kind::kBarrier:
      collective.barrier();
      break;
    case Kind::kAllreduce:
      collective.allreduce(narrow, with.op);
      break;
    case Kind::kBroadcast:
      collective.broadcast(narrow, with.root);
      break;
    case Kind::kReduce:
      collective.reduce(narrow, with.root, with.op);
      break;
    case Kind::kAllgather:
      collective.allgather(wide, narrow[0]);
      break;
    case Kind::kReduceScatter:
      collective.reduce_scatter(narrow[0], wide, with.op);
      break;
    case Kind::kGather:
      collective.gather(wide, narrow[0], with.root);
      break;
    case Kind::kScatter:
      collective.scatter(narrow[0], wide, with.root);
      break;
    default:
      collective.alltoall(wide, list(membership.size));
  }
  return call;
}

// Changes one argument, and returns the words that the error should have for it.
std::string make_odd(Random& random, Arguments& usual, Arguments& odd) {
  using enum Kind;
  const auto among = [&](std::initializer_list<Kind> kinds) {
    usual.kind = odd.kind = random.pick(kinds);
  };
  among({kAllreduce, kBroadcast, kReduce, kAllgather, kReduceScatter, kGather, kScatter,
         kAlltoallLists});
  switch (random.below(6)) {
    case 0:
      odd.kind = static_cast<Kind>((static_cast<int>(usual.kind) + random.between(1, 8)) % 9);
      return "different collectives";
    case 1:
      odd.dtype = random.pick({kUint32, kUint8});
      return "different dtypes";
    case 2:
      among({kAllreduce, kReduce, kReduceScatter});
      odd.op = ReduceOp::kMax;
      return "different ops";
    case 3:
      among({kBroadcast, kReduce, kGather, kScatter});
      odd.root = 1;
      return "different roots";
    case 4:
      among({kAllreduce, kBroadcast, kReduce});
      odd.fused = 2;
      return "shapes";
    default:
      among({kAllreduce, kBroadcast, kReduce, kAllgather, kReduceScatter});
      odd.shape = random.pick<Shape>({{6, 4}, {24}, {4, 7}, {0}, {3000}});
      return "shapes";
  }
}

void check_one_odd_rank(Random& random, int size, const Arguments& usual, const Arguments& odd,
                        const std::string& words) {
  const int culprit = random.below(size);
  Simulator sim(random, size, random_hosts(random, size));
  if (random.one_in(2)) sim.warm_up();
  Calls calls;
  for (int rank = 0; rank < size; ++rank) {
    calls.push_back(make_call(random, {rank, size}, rank == culprit ? odd : usual));
  }
  sim.issue_at_once(calls);
  sim.settle();
  for (const auto& call : calls) {
    check_failure(call->failure, Cause::kMismatch, size == 2 ? Ranks{0, 1} : Ranks{culprit}, words);
    CHECK(call->wrote_nothing);
  }
  CHECK(sim.elapsed() < 200ms);
}

TEST(the_odd_rank_is_blamed_everywhere, 200) {
  Arguments usual, odd;
  const std::string words = make_odd(random, usual, odd);
  check_one_odd_rank(random, random.between(2, 12), usual, odd, words);
}

TEST(the_odd_rank_among_64_is_blamed, 1) {
  check_one_odd_rank(random, 64, {}, {.dtype = kUint32}, "different dtypes");
}

// The odd rank and one other have called, and found that they disagree. The rest have not called.
struct EarlyQuarrel {
  explicit EarlyQuarrel(Random& random) : random(random) {
    if (random.one_in(2)) sim.warm_up();
    call(culprit);
    call(witness);
    sim.run_until_quiet();
  }

  void call(int rank) {
    const Arguments arguments{.dtype = rank == culprit ? kUint32 : kFloat32};
    sim.issue(rank, make_call(random, {rank, size}, arguments));
  }

  void check_blame(const Ranks& ranks, const std::string& words) {
    sim.settle();
    for (const int rank : both)
      check_failure(sim.calls(rank)[0]->failure, Cause::kMismatch, ranks, words);
  }

  Random& random;
  int size = random.between(3, 8);
  int culprit = random.below(size - 1);
  int witness = (culprit + random.between(1, size - 2)) % (size - 1);
  Ranks both{std::min(culprit, witness), std::max(culprit, witness)};
  Simulator sim{random, size};
};

TEST(ranks_that_call_a_little_later_settle_who_is_odd, 100) {
  EarlyQuarrel quarrel(random);
  const Duration delay = random.between(0, 350) * 1ms;
  quarrel.sim.pass(delay);
  for (int rank = 0; rank < quarrel.size; ++rank) {
    if (std::ranges::count(quarrel.both, rank) == 0) quarrel.call(rank);
  }
  quarrel.check_blame({quarrel.culprit}, "different dtypes");
  CHECK(quarrel.sim.elapsed() < delay + 40ms);
}

TEST(ranks_that_never_call_hold_a_mismatch_up_only_briefly, 30) {
  EarlyQuarrel quarrel(random);
  quarrel.check_blame(quarrel.both, "no call yet");
  CHECK(quarrel.sim.elapsed() < 450ms);
}

TEST(a_late_rank_that_ends_does_not_hide_a_mismatch, 60) {
  EarlyQuarrel quarrel(random);
  const int late = quarrel.size - 1;
  if (random.one_in(3)) {
    quarrel.sim.engine(late).abort("gave up");
  } else {
    random.one_in(2) ? quarrel.sim.close(late) : quarrel.sim.kill(late);
  }
  quarrel.check_blame(quarrel.both, "different dtypes");
}

TEST(a_mismatch_amid_other_work_spares_what_came_before, 100) {
  const int size = random.between(2, 6);
  const int culprit = random.below(size);
  Arguments usual, odd;
  const std::string words = make_odd(random, usual, odd);
  Simulator sim(random, size);
  sim.issue(random_collective(random, size, 300));
  for (int rank = 0; rank < size; ++rank) {
    sim.issue(rank, make_call(random, {rank, size}, rank == culprit ? odd : usual));
  }
  sim.issue(random_collective(random, size, 300));
  sim.settle();
  for (int rank = 0; rank < size; ++rank) {
    check_success(sim.calls(rank)[0]->failure);
    for (const int index : {1, 2}) {
      const Call& call = *sim.calls(rank)[index];
      CHECK(call.failure && call.wrote_nothing);
      check_failure(call.failure, Cause::kMismatch, call.failure->ranks(), words);
      CHECK(std::ranges::count(call.failure->ranks(), culprit) == 1, call.failure->what());
    }
  }
}

TEST(a_piece_that_does_not_fit_blames_both_of_its_ends, 100) {
  const int size = random.between(2, 7);
  const int from = random.below(size);
  const int to = (from + random.between(1, size - 1)) % size;
  const Kind kind = random.pick({Kind::kGather, Kind::kScatter, Kind::kAlltoallSplits});
  Simulator sim(random, size, random_hosts(random, size));
  if (random.one_in(2)) sim.warm_up();
  Calls calls = new_calls(size);
  for (int rank = 0; rank < size; ++rank) {
    if (kind != Kind::kAlltoallSplits) {
      const Shape shape{rank == from ? 5 : 4};
      calls[rank] = make_call(random, {rank, size}, {.kind = kind, .shape = shape, .root = to});
      continue;
    }
    Shape splits(size, 2);
    splits[to] += rank == from ? 1 : 0;
    const Array input = calls[rank]->add(random, kUint8, {(2 * size) + splits[to] - 2}).array();
    const Array output = calls[rank]->add(random, kUint8, {2 * size}).array();
    calls[rank]->collective({rank, size}).alltoall({output}, {input}, Splits{{}, splits});
  }
  sim.issue_at_once(calls);
  sim.settle();
  for (const auto& call : calls) {
    check_failure(call->failure, Cause::kMismatch, {std::min(from, to), std::max(from, to)});
    CHECK(call->wrote_nothing);
  }
}

TEST(a_send_that_does_not_fit_its_recv_fails_the_group, 60) {
  Simulator sim(random, 3);
  const int64_t count = random.pick({2, 20000});
  const bool dtypes = random.one_in(2);
  const Shape shape = dtypes ? Shape{count} : random.pick<Shape>({{count + 1}, {count - 1}, {0}});
  const Calls calls = new_calls(2);
  calls[0]->transfer(random, Operation::Type::kSend, {2, 3}, 0, 0, kUint8, {count});
  calls[1]->transfer(random, Operation::Type::kRecv, {0, 3}, 2, 0, dtypes ? kUint16 : kUint8,
                     shape);
  sim.issue(2, calls[0]);
  sim.issue(0, calls[1]);
  sim.settle();
  CHECK(calls[1]->failure && calls[1]->wrote_nothing);
  for (int rank = 0; rank < 3; ++rank) {
    check_failure(sim.engine(rank).failure(), Cause::kMismatch, {0, 2},
                  dtypes ? "different dtypes" : "different shapes");
  }
}

}  // namespace
}  // namespace pgsdk::test
