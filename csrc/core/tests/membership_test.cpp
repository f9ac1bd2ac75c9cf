// Ranks run an elastic job's loop (allreduce, agree, and shrink on any failure) while they are
// killed, frozen and cut off from each other at random moments.
#include <algorithm>
#include <deque>

#include "core/engine/engine.h"
#include "core/tests/call.h"
#include "core/tests/sim_transport.h"

namespace pgsdk::test {
namespace {

using namespace std::chrono_literals;
using Members = std::vector<int>;  // by their first ranks

constexpr Duration kSilence = 40ms;
constexpr Duration kTimeout = 20s;
constexpr size_t kSteps = 12;
constexpr size_t kElements = 40;  // several frames on the narrow cables
constexpr DType kInt64{Element::kInt64, 8, "int64"};

// While a route is blocked, nothing passes and nothing is lost, as with TCP's retransmissions.
struct Route {
  Cable cable;
  TimePoint blocked_until{};
};

class BlockableTransport final : public Transport {
 public:
  BlockableTransport(Route& route, int side, const std::unique_ptr<Engine>& peer)
      : Transport(0, route.cable.max_body, route.cable.max_bulk),
        route_(route),
        inner_(make_sim_transport(route.cable, side)),
        peer_(peer) {}

  bool can_send(Lane lane, size_t size) override { return inner_->can_send(lane, size); }
  void send(Lane lane, const Head& head, Bytes body) override { inner_->send(lane, head, body); }
  std::optional<Frame> peek(Lane lane) override {
    return open() ? inner_->peek(lane) : std::nullopt;
  }
  void pop(Lane lane) override { inner_->pop(lane); }
  bool flush() override { return inner_->flush(); }
  bool flushed(Lane lane) const override { return inner_->flushed(lane); }
  void refresh() override { open() ? inner_->refresh() : void(); }
  bool ended(Lane lane) const override { return open() && inner_->ended(lane); }
  bool peer_is_dead() override { return open() && !peer_; }

 private:
  bool open() const { return route_.cable.network.now >= route_.blocked_until; }

  Route& route_;
  std::unique_ptr<Transport> inner_;
  const std::unique_ptr<Engine>& peer_;
};

struct Worker {
  enum class State : uint8_t { kReducing, kAgreeing, kShrinking, kFinished, kVotedOut, kTimedOut };

  std::unique_ptr<Engine> engine;
  State state = State::kReducing;
  std::shared_ptr<Operation> pending;
  Membership membership{};
  std::vector<int64_t> tensor;
  std::vector<Members> memberships;
  std::vector<int64_t> commits;  // for each step, a bit for each worker in its sum
  std::vector<size_t> commits_at_shrink;
  TimePoint frozen_until{};
};

class Job {
 public:
  Job(Random& random, int size) : random_(random), network_{random}, workers_(size) {
    std::vector<Links> links(size);
    Members all;
    for (int rank = 0; rank < size; ++rank) {
      all.push_back(rank);
      links[rank].resize(size);
      for (int peer = 0; peer < rank; ++peer) {
        Route& route = routes_.emplace_back(Route{Cable(network_)});
        links[peer][rank] = std::make_unique<Link>(
            std::make_unique<BlockableTransport>(route, 0, workers_[rank].engine));
        links[rank][peer] = std::make_unique<Link>(
            std::make_unique<BlockableTransport>(route, 1, workers_[peer].engine));
      }
    }
    for (int rank = 0; rank < size; ++rank) {
      Worker& worker = workers_[rank];
      worker.engine =
          std::make_unique<Engine>("sim", rank, std::move(links[rank]), Liveness{kSilence, true});
      worker.membership = worker.engine->membership();
      worker.memberships = {all};
    }
  }

  // `resets` also breaks connections for good with both ends alive, which may leave no quorum.
  void run(int faults, bool resets) {
    const int rarity = random_.pick({10, 40, 200});
    while (std::ranges::any_of(workers_, &Job::working)) {
      bool moved = false;
      for (size_t turn = 0; turn < workers_.size(); ++turn) {
        if (!take_turn(any_worker())) continue;
        moved = true;
        check_live_workers_agree();
        // Counted in turns that moved, so that faults fall inside the protocol, not its waits.
        if (faults > 0 && random_.one_in(rarity)) {
          --faults;
          inject(resets);
        }
      }
      if (moved) network_.busy_until = std::max(network_.busy_until, network_.now + 200us);
      network_.now += network_.now < network_.busy_until ? 20us : 2ms;
      CHECK(network_.now < TimePoint(20 * kTimeout), "hung");
    }
    for (const Worker& worker : workers_) CHECK(resets || worker.state != Worker::State::kTimedOut);
  }

 private:
  static bool working(const Worker& worker) {
    return worker.engine && worker.state < Worker::State::kFinished;
  }

  int any_worker() { return random_.below(workers_.size()); }

  void inject(bool resets) {
    const TimePoint until = network_.now + (kSilence * random_.pick({1, 6, 30}) / 2);
    const uint64_t side = random_.bits();
    switch (random_.below(resets ? 6 : 5)) {
      case 0:
      case 1:
        return workers_[any_worker()].engine.reset();
      case 2:
        workers_[any_worker()].frozen_until = until;
        return;
      case 3:
        routes_[random_.below(routes_.size())].blocked_until = until;
        return;
      case 4:
        for (size_t rank = 0, index = 0; rank < workers_.size(); ++rank) {
          for (size_t peer = 0; peer < rank; ++peer, ++index) {
            if ((((side >> rank) ^ (side >> peer)) & 1U) != 0) routes_[index].blocked_until = until;
          }
        }
        return;
      default:
        routes_[random_.below(routes_.size())].cable.cut(true);
    }
  }

  bool take_turn(int id) {
    Worker& worker = workers_[id];
    if (!worker.engine || network_.now < worker.frozen_until) return false;
    bool moved = worker.engine->advance(network_.now);
    if (random_.one_in(2)) moved |= worker.engine->check_peers(network_.now);
    worker.engine->ended().clear();
    if (worker.state > Worker::State::kFinished && random_.one_in(50)) worker.engine.reset();
    if (worker.state == Worker::State::kFinished && random_.one_in(50) && worker.engine->finish()) {
      worker.engine.reset();
    }
    if (!working(worker) || (worker.pending && !worker.pending->done())) return moved;
    if (worker.pending) {
      go_on(worker, std::exchange(worker.pending, nullptr).get());
    } else {
      call(worker, id);
    }
    return true;
  }

  void call(Worker& worker, int id) {
    if (worker.state == Worker::State::kReducing) {
      worker.tensor.assign(kElements, int64_t{1} << id);
      const int64_t shape[] = {kElements};
      Caller{worker.membership, worker.pending}
          .allreduce({Array(worker.tensor.data(), kInt64, shape)}, ReduceOp::kSum)
          .restore_on_failure();
    } else {
      const bool shrink = worker.state == Worker::State::kShrinking;
      worker.pending = std::make_shared<Vote>(worker.membership, shrink, true);
    }
    worker.pending->timeout = kTimeout;
    try {
      worker.engine->submit(worker.pending, network_.now);
    } catch (const Failure& failure) {
      worker.pending->end(std::make_shared<const Failure>(failure));
    }
  }

  void go_on(Worker& worker, const Operation* ended) {
    using enum Worker::State;
    const SharedFailure& failure = ended->failure();
    if (worker.state == kReducing) {
      int64_t sum = 0;
      for (const int member : worker.memberships.back()) sum += int64_t{1} << member;
      if (failure) sum = int64_t{1} << worker.memberships.back()[worker.membership.rank];
      CHECK(worker.tensor == std::vector<int64_t>(kElements, sum));
      worker.state = failure ? kShrinking : kAgreeing;
    } else if (failure) {
      worker.state = failure->cause() == Cause::kPeer ? kVotedOut : kTimedOut;
    } else if (worker.state == kAgreeing) {
      if (static_cast<const Vote*>(ended)->agreed) worker.commits.push_back(worker.tensor[0]);
      worker.state = worker.commits.size() == kSteps ? kFinished : kReducing;
      if (worker.state == kFinished) worker.engine->leave({});
    } else {
      // Whoever is in a new membership has committed exactly the steps that the others have.
      for (const Worker& other : workers_) {
        if (!other.engine || other.memberships.size() <= worker.memberships.size()) continue;
        CHECK(other.commits_at_shrink[worker.memberships.size() - 1] == worker.commits.size());
      }
      worker.commits_at_shrink.push_back(worker.commits.size());
      Members members;
      for (const int rank : worker.engine->survivors()) {
        members.push_back(worker.memberships.back()[rank]);
      }
      worker.memberships.push_back(members);
      worker.membership = worker.engine->membership();
      worker.state = kReducing;
    }
  }

  template <typename T>
  static bool one_continues_the_other(const std::vector<T>& a, const std::vector<T>& b) {
    return std::equal(a.begin(), a.begin() + std::min(a.size(), b.size()), b.begin());
  }

  // Never two live memberships, and never two accounts of a step.
  void check_live_workers_agree() const {
    for (const Worker& a : workers_) {
      for (const Worker& b : workers_) {
        if (!a.engine || !b.engine) continue;
        CHECK(one_continues_the_other(a.memberships, b.memberships));
        CHECK(one_continues_the_other(a.commits, b.commits));
      }
    }
  }

  Random& random_;
  Network network_;
  std::deque<Route> routes_;
  std::vector<Worker> workers_;
};

TEST(membership_survives_deaths_freezes_and_partitions, 400) {
  Job(random, random.between(2, 8)).run(random.between(1, 12), false);
}

TEST(membership_stays_single_when_connections_break_for_good, 100) {
  Job(random, random.between(2, 7)).run(random.between(1, 10), true);
}

}  // namespace
}  // namespace pgsdk::test
