// Runs real engines over simulated links, on one thread, in an order that the seed decides.
#pragma once

#include <deque>

#include "core/engine/engine.h"
#include "core/tests/call.h"
#include "core/tests/sim_transport.h"

namespace pgsdk::test {

// Whatever the test, it checks that each success has the right result, that no tensor is touched
// after its operation has ended, and that nothing hangs.
class Simulator {
 public:
  // Without a `max_body`, each cable has a random one.
  Simulator(Random& random, int size, const Ranks& hosts = {}, size_t max_body = 0);

  // The rank makes its calls in order, each at a random moment, and waits for none.
  void issue(int rank, const std::shared_ptr<Call>& call);
  void issue(const Calls& one_for_each_rank);
  // Every rank makes the call before any hears of another's.
  void issue_at_once(const Calls& one_for_each_rank);
  // Runs a first collective and forgets it, so that later calls are compared in a host's segment.
  void warm_up();
  // A random mix of collectives and transfers, which can all finish.
  void issue_workload(int count, int most);

  void run(int rounds);
  // Runs until nothing moves, but lets no timer run out.
  void run_until_quiet();
  // Lets that time go by, with the timers that fall in it.
  void pass(Duration time);
  // Runs until every running rank's calls have ended, and no timer is left.
  void settle();

  // After its calls, as Communicator::close does.
  void close(int rank) { ranks_[rank].closing = true; }
  void close_on_failure(int rank) { ranks_[rank].closes_on_failure = true; }
  void kill(int rank) { ranks_[rank].engine.reset(); }
  void freeze(int rank, bool frozen = true);

  Engine& engine(int rank) { return *ranks_[rank].engine; }
  bool gone(int rank) const { return !ranks_[rank].engine; }
  Cable& cable(int rank, int peer);
  const Calls& calls(int rank) const { return ranks_[rank].calls; }
  void check_all_succeeded() const;
  TimePoint now() const { return network_.now; }
  Duration elapsed() const { return network_.now.time_since_epoch(); }

 private:
  struct Rank {
    std::unique_ptr<Engine> engine;
    Calls calls;
    size_t submitted = 0;
    int laziness = 1;
    TimePoint looked_in_vain{};
    bool frozen = false;
    bool closing = false;
    bool closes_on_failure = false;
    bool left = false;

    bool running() const { return engine && !frozen; }
  };

  TimePoint next_timer() const;
  void take_turn(Rank& rank);
  bool act(Rank& rank);
  static void retire_ended(Rank& rank);
  void stir() { network_.busy_until = std::max(network_.busy_until, network_.now); }

  Random& random_;
  Network network_;
  std::deque<Cable> cables_;
  std::vector<Rank> ranks_;
  Ranks order_;
};

}  // namespace pgsdk::test
