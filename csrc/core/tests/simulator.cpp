#include "core/tests/simulator.h"

#include <algorithm>

namespace pgsdk::test {
namespace {

constexpr Duration kRoundTime = 10us;

}  // namespace

Simulator::Simulator(Random& random, int size, const Ranks& hosts, size_t max_body)
    : random_(random), network_{random}, ranks_(size) {
  Topology topology(size, hosts);
  std::vector<Links> links(size);
  for (int rank = 0; rank < size; ++rank) {
    links[rank].resize(size);
    for (int peer = 0; peer < rank; ++peer) {
      Cable& cable = cables_.emplace_back(network_);
      cable.local = topology.hosts()[rank] == topology.hosts()[peer];
      if (max_body > 0) cable.max_body = cable.max_bulk = max_body;
      links[peer][rank] = std::make_unique<Link>(make_sim_transport(cable, 0));
      links[rank][peer] = std::make_unique<Link>(make_sim_transport(cable, 1));
    }
  }
  topology.has_segments = !random.one_in(3);
  // One link that cannot pass a region keeps its whole team from having a segment.
  if (size > 1 && random.one_in(8)) cables_[random.below(cables_.size())].local = false;
  for (int rank = 0; rank < size; ++rank) {
    ranks_[rank].engine =
        std::make_unique<Engine>("sim", rank, std::move(links[rank]), Liveness(), topology);
    ranks_[rank].laziness = random.pick({1, 1, 2, 6});
    order_.push_back(rank);
  }
}

Cable& Simulator::cable(int rank, int peer) {
  const auto [low, high] = std::minmax(rank, peer);
  return cables_[(high * (high - 1) / 2) + low];
}

void Simulator::issue(int rank, const std::shared_ptr<Call>& call) {
  ranks_[rank].calls.push_back(call);
}

void Simulator::issue(const Calls& one_for_each_rank) {
  for (size_t rank = 0; rank < ranks_.size(); ++rank) issue(rank, one_for_each_rank[rank]);
}

void Simulator::issue_at_once(const Calls& one_for_each_rank) {
  issue(one_for_each_rank);
  for (Rank& rank : ranks_) {
    while (rank.submitted < rank.calls.size()) act(rank);
  }
}

void Simulator::warm_up() {
  issue(random_collective(random_, ranks_.size(), 4, Kind::kBroadcast));
  run_until_quiet();
  check_all_succeeded();
  for (Rank& rank : ranks_) {
    rank.calls.clear();
    rank.submitted = 0;
  }
}

void Simulator::issue_workload(int count, int most) {
  const int size = ranks_.size();
  for (; count > 0; --count) {
    if (size == 1 || random_.one_in(2)) {
      issue(random_collective(random_, size, most));
      continue;
    }
    const int from = random_.below(size);
    const int to = (from + random_.between(1, size - 1)) % size;
    const Shape shape = random_shape(random_, most);
    const Calls pair = random_transfer(random_, size, from, to, random_.below(3), shape);
    issue(from, pair[0]);
    issue(to, pair[1]);
  }
}

void Simulator::freeze(int rank, bool frozen) {
  ranks_[rank].frozen = frozen;
  stir();
}

void Simulator::retire_ended(Rank& rank) {
  for (const auto& operation : std::exchange(rank.engine->ended(), {})) {
    CHECK(operation->done());
    const auto call = std::ranges::find(rank.calls, operation, &Call::operation);
    CHECK(call != rank.calls.end());
    (*call)->retire(operation->failure());
  }
}

// Does the next thing that the rank's program would. True if there is any.
bool Simulator::act(Rank& rank) {
  if (rank.submitted < rank.calls.size()) {
    while (rank.submitted < rank.calls.size() && !random_.one_in(3)) {
      Call& call = *rank.calls[rank.submitted++];
      try {
        rank.engine->submit(call.operation, now());
      } catch (const Failure& failure) {
        call.retire(std::make_shared<const Failure>(failure));
      }
    }
    return true;
  }
  rank.closing |= rank.closes_on_failure && rank.engine->failure();
  if (!rank.closing || std::exchange(rank.left, true)) return false;
  rank.engine->leave(now());
  return true;
}

void Simulator::take_turn(Rank& rank) {
  bool moved = act(rank);
  retire_ended(rank);
  moved |= rank.engine->advance(now());
  retire_ended(rank);
  if (random_.one_in(moved ? 8 : 2)) {
    moved |= rank.engine->check_peers(now());
    retire_ended(rank);
    if (!moved) rank.looked_in_vain = now();
    if (rank.left && rank.engine->idle() && rank.engine->finish()) rank.engine.reset();
  }
  if (moved) stir();
}

void Simulator::run(int rounds) {
  for (; rounds > 0; --rounds) {
    network_.now += kRoundTime;
    random_.shuffle(order_);
    for (const int index : order_) {
      Rank& rank = ranks_[index];
      if (rank.running() && random_.one_in(rank.laziness)) take_turn(rank);
    }
  }
}

void Simulator::run_until_quiet() {
  stir();
  const auto may_move = [&](const Rank& rank) {
    return rank.running() && rank.looked_in_vain <= network_.busy_until;
  };
  while (std::ranges::any_of(ranks_, may_move)) run(1);
}

TimePoint Simulator::next_timer() const {
  TimePoint next = kNever;
  for (const Rank& rank : ranks_) {
    if (rank.running()) next = std::min(next, rank.engine->next_timer(now()));
  }
  return next;
}

void Simulator::pass(Duration time) {
  for (const TimePoint end = now() + time; now() < end; run_until_quiet()) {
    network_.now = std::clamp(next_timer(), now(), end);
  }
}

void Simulator::settle() {
  for (run_until_quiet(); next_timer() != kNever; run_until_quiet()) {
    network_.now = std::max(now(), next_timer());
  }
  for (const Rank& rank : ranks_) {
    for (const auto& call : rank.calls) {
      CHECK(call->retired || !rank.running(), "hung in " + call->operation->describe());
      for (const Tensor& tensor : call->tensors) CHECK(!call->retired || tensor.untouched());
    }
  }
}

void Simulator::check_all_succeeded() const {
  for (const Rank& rank : ranks_) {
    for (const auto& call : rank.calls) {
      CHECK(call->retired);
      check_success(call->failure);
    }
  }
  CHECK(elapsed() < 30s, "it took a timer to make progress");
}

}  // namespace pgsdk::test
