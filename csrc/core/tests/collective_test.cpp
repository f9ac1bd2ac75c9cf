// Collectives that are called rightly give the reference's result.
#include <functional>

#include "core/tests/simulator.h"

namespace pgsdk::test {
namespace {

void run_one(Random& random, int size, int most, std::optional<Kind> kind) {
  Simulator sim(random, size);
  sim.issue(random_collective(random, size, most, kind));
  sim.settle();
  sim.check_all_succeeded();
}

TEST(every_collective_matches_the_reference, 40) {
  for (int kind = 0; kind < kKindCount; ++kind) {
    const int size = random.between(1, 9);
    run_one(random, size, random.pick({4, 100, 600}), static_cast<Kind>(kind));
  }
}

TEST(allreduce_matches_on_both_sides_of_the_one_trip_limit, 30) {
  const int size = random.between(2, 7);
  run_one(random, size, 40000 / size, Kind::kAllreduce);
}

TEST(pieces_larger_than_the_scratch_memory_match, 2) {
  for (const Kind kind : {Kind::kAllreduce, Kind::kAllgather, Kind::kReduceScatter}) {
    run_one(random, random.between(1, 2), 150000, kind);
  }
}

TEST(many_operations_in_flight_match, 30) {
  Simulator sim(random, random.between(1, 6));
  sim.issue_workload(40, 200);
  sim.settle();
  sim.check_all_succeeded();
}

TEST(tens_of_ranks_match, 6) { run_one(random, random.between(17, 48), 20, std::nullopt); }

TEST(a_group_of_256_matches, 1) {
  Simulator sim(random, 256);
  sim.issue(random_collective(random, 256, 300, Kind::kAllreduce));
  sim.issue(random_collective(random, 256, 2, Kind::kAlltoallSplits));
  sim.issue(random_collective(random, 256, 20, Kind::kGather));
  sim.settle();
  sim.check_all_succeeded();
}

TEST(a_ranks_own_piece_may_be_in_place, 20) {
  const int size = random.between(1, 5);
  const int64_t count = random.between(1, 300);
  std::vector<std::vector<uint32_t>> gathered(size), summed(size);
  Simulator sim(random, size);
  for (int rank = 0; rank < size; ++rank) {
    for (int i = 0; i < size * count; ++i) {
      gathered[rank].push_back(i / count == rank ? i : 0);
      summed[rank].push_back(i);
    }
    const auto wide = [&](auto& all) { return Array(all.data(), kUint32, Shape{size * count}); };
    const auto own = [&](auto& all) { return Array(&all[rank * count], kUint32, Shape{count}); };
    const Calls calls = new_calls(2);
    calls[0]->collective({rank, size}).allgather({wide(gathered[rank])}, own(gathered[rank]));
    calls[1]
        ->collective({rank, size})
        .reduce_scatter(own(summed[rank]), {wide(summed[rank])}, ReduceOp::kSum);
    for (const auto& call : calls) sim.issue(rank, call);
  }
  sim.settle();
  sim.check_all_succeeded();
  for (int rank = 0; rank < size; ++rank) {
    for (uint32_t i = 0; i < size * count; ++i) {
      CHECK(gathered[rank][i] == i);
      CHECK(summed[rank][i] == (i / count == rank ? i * size : i));
    }
  }
}

TEST(bad_arguments_are_refused_at_the_call, 1) {
  uint32_t memory[16];
  const auto at = [&](int offset, int64_t count, DType dtype = kUint32) {
    return Array(memory + offset, dtype, Shape{count});
  };
  const auto refuses = [](const char* words, const std::function<void(Caller&)>& call) {
    SharedFailure refusal;
    try {
      std::shared_ptr<Operation> made;
      Caller caller{{0, 2}, made};
      call(caller);
    } catch (const Failure& failure) {
      refusal = std::make_shared<const Failure>(failure);
    }
    check_failure(refusal, Cause::kUsage, {}, words);
  };
  using C = Caller;
  refuses("root is 2", [&](C& c) { c.broadcast({at(0, 4)}, 2); });
  refuses("is empty", [&](C& c) { c.allreduce({}, ReduceOp::kSum); });
  refuses("not defined", [&](C& c) {
    Array truths = at(0, 4);
    truths.dtype.element = Element::kBool;
    c.allreduce({truths}, ReduceOp::kAvg);
  });
  refuses("overlaps", [&](C& c) { c.allreduce({at(0, 4), at(3, 4)}, ReduceOp::kSum); });
  refuses("overlaps", [&](C& c) { c.allgather({at(0, 8)}, at(4, 4)); });
  refuses("overlaps", [&](C& c) { c.alltoall({at(0, 8)}, {at(0, 8)}, Splits{}); });
  refuses("2 times", [&](C& c) { c.allgather({at(0, 7)}, at(8, 4)); });
  refuses("one dtype", [&](C& c) { c.allgather({at(0, 8)}, at(8, 4, kFloat32)); });
  refuses("must pass a list", [&](C& c) { c.gather({}, at(0, 4), 0); });
  refuses("only the root", [&](C& c) { c.scatter(at(8, 4), {at(0, 8)}, 1); });
  refuses("divide up", [&](C& c) { c.alltoall({at(0, 4)}, {at(4, 4)}, Splits{Shape{5, -1}, {}}); });
}

}  // namespace
}  // namespace pgsdk::test
