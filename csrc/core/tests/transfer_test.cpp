// Sends and recvs that are called rightly.
#include "core/tests/simulator.h"

namespace pgsdk::test {
namespace {

TEST(both_ranks_may_send_first_and_receive_in_another_tag_order, 20) {
  Simulator sim(random, 2);
  std::vector<Calls> recvs(2);
  for (int tag = 0; tag < 6; ++tag) {
    for (const int from : {0, 1}) {
      const Shape shape = random_shape(random, random.pick({8, 500, 9000}));
      const Calls pair = random_transfer(random, 2, from, 1 - from, tag, shape, random.one_in(2));
      sim.issue(from, pair[0]);
      recvs[1 - from].push_back(pair[1]);
    }
  }
  for (const int rank : {0, 1}) {
    random.shuffle(recvs[rank]);
    for (const auto& recv : recvs[rank]) {
      sim.issue(rank, recv);
      sim.run_until_quiet();
      CHECK(recv->retired);
    }
  }
  sim.settle();
  sim.check_all_succeeded();
}

// Otherwise its peer would expose first, and it would copy all of that before exposing its own.
TEST(a_rank_that_swaps_offers_its_send_before_it_accepts_the_other, 1) {
  Simulator sim(random, 2, {}, 1024);
  sim.cable(0, 1).capacity = 16;
  const Calls in = random_transfer(random, 2, 1, 0, 0, {5000});
  const Calls out = random_transfer(random, 2, 0, 1, 0, {5000});
  sim.issue(1, in[0]);
  sim.run_until_quiet();
  for (const auto& call : {in[1], out[0]}) sim.engine(0).submit(call->operation, sim.now());
  sim.engine(0).advance(sim.now());
  std::vector<MessageKind> kinds;
  for (const auto& message :
       sim.cable(0, 1).wires[0][static_cast<size_t>(Lane::kMessage)].packets) {
    kinds.push_back(static_cast<MessageKind>(message.head.kind));
  }
  CHECK(kinds == std::vector({MessageKind::kLayout, MessageKind::kOffer, MessageKind::kAccept}));
}

TEST(a_large_transfer_goes_on_among_small_sends_that_nobody_waits_for, 10) {
  Simulator sim(random, 2, {}, 1024);
  Cable& cable = sim.cable(0, 1);
  cable.capacity = 16;
  cable.most_delay_us = 0;
  const int from = random.below(2);
  const Calls large = random_transfer(random, 2, from, 1 - from, 1, {2000});
  sim.engine(from).submit(large[0]->operation, sim.now());
  sim.engine(1 - from).check_peers(sim.now());
  sim.engine(1 - from).submit(large[1]->operation, sim.now());
  Calls small;
  while (!large[1]->operation->done()) {
    CHECK(small.size() < 200);
    small.push_back(random_transfer(random, 2, 0, 1, 0, {1})[0]);
    sim.engine(0).submit(small.back()->operation, sim.now());
    sim.engine(1).advance(sim.now());
    sim.engine(1).check_peers(sim.now());
  }
  check_success(large[1]->operation->failure());
}

TEST(small_sends_end_at_once_until_the_receiver_is_full, 2) {
  Simulator sim(random, 2, {}, 65536);
  // The second time shows that the room is given back.
  for (int time = 0; time < 2; ++time) {
    std::vector<Calls> pairs;
    for (int i = 0; i < 150; ++i) {
      pairs.push_back(random_transfer(random, 2, 0, 1, 0, {1500}));
      sim.issue(0, pairs.back()[0]);
    }
    sim.run_until_quiet();
    size_t held = 0;
    for (const Calls& pair : pairs) {
      if (pair[0]->retired) held += pair[0]->tensors.front().array().bytes;
    }
    CHECK(held > 256 * kKiB && held <= 512 * kKiB, std::to_string(held));
    for (const Calls& pair : pairs) sim.issue(1, pair[1]);
    sim.run_until_quiet();
  }
  sim.settle();
  sim.check_all_succeeded();
}

TEST(recvs_from_any_rank_take_each_send_once_and_in_order, 40) {
  const int size = random.between(2, 6);
  const int64_t count = random.pick({1, 300});
  constexpr int kEach = 4;
  Simulator sim(random, size);
  std::list<std::vector<uint32_t>> memory;
  const auto issue = [&](int rank, Operation::Type type, std::optional<int64_t> peer, int value) {
    const auto call = std::make_shared<Call>();
    const Array array(memory.emplace_back(count, value).data(), kUint32, Shape{count});
    call->operation = std::make_shared<Transfer>(type, Membership{rank, size}, array, peer, 7);
    call->operation->timeout = 60s;
    sim.issue(rank, call);
  };
  for (int i = 0; i < kEach; ++i) {
    for (int rank = 1; rank < size; ++rank) {
      issue(rank, Operation::Type::kSend, 0, (rank * kEach) + i);
      issue(0, Operation::Type::kRecv, std::nullopt, 0);
    }
  }
  sim.settle();
  sim.check_all_succeeded();
  std::vector<uint32_t> taken(size);
  for (const auto& call : sim.calls(0)) {
    const auto& recv = static_cast<Transfer&>(*call->operation);
    const uint32_t last = reinterpret_cast<uint32_t*>(recv.array.data)[count - 1];
    CHECK(last == (recv.peer * kEach) + taken.at(recv.peer)++);
  }
}

TEST(an_unmatched_recv_is_withdrawn_and_the_group_goes_on, 30) {
  Simulator sim(random, 3);
  const bool from_any = random.one_in(2);
  const auto lonely = random_transfer(random, 3, 1, 0, 0, {5}, from_any)[1];
  lonely->operation->timeout = 1s;
  sim.issue(0, lonely);
  sim.settle();
  check_failure(lonely->failure, Cause::kDeadline, from_any ? Ranks{} : Ranks{1}, "withdrawn");
  CHECK(lonely->wrote_nothing && sim.elapsed() >= 1s && sim.elapsed() < 1100ms);

  const Calls pair = random_transfer(random, 3, 1, 0, 0, random_shape(random, 500));
  sim.issue(1, pair[0]);
  sim.issue(0, pair[1]);
  sim.settle();
  for (const auto& call : pair) check_success(call->failure);
}

TEST(a_withdrawal_that_races_with_the_send_loses_nothing, 100) {
  Simulator sim(random, 2);
  const Calls pair = random_transfer(random, 2, 1, 0, 0, {5});
  sim.issue(0, pair[1]);
  sim.run_until_quiet();
  sim.issue(1, pair[0]);
  sim.run(random.below(12));
  sim.engine(0).expire(*pair[1]->operation, 1s, sim.now());
  sim.settle();
  if (!pair[1]->failure) return;
  check_failure(pair[1]->failure, Cause::kDeadline, {1}, "withdrawn");
  const auto again = std::make_shared<Call>();
  const DType dtype = pair[0]->tensors.front().array().dtype;
  uint64_t memory[5];
  again->operation = std::make_shared<Transfer>(Operation::Type::kRecv, Membership{0, 2},
                                                Array(memory, dtype, Shape{5}), 1, 0);
  again->operation->timeout = 1s;
  sim.issue(0, again);
  sim.settle();
  check_success(again->failure);
}

}  // namespace
}  // namespace pgsdk::test
