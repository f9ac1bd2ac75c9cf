// The segment that a host's ranks share. The simulator's tests also run through it.
#include <algorithm>
#include <list>
#include <numeric>

#include "core/collectives/algorithms/algorithms.h"
#include "core/collectives/host_exchange.h"
#include "core/engine/engine.h"
#include "core/tests/call.h"
#include "core/tests/wiring.h"

namespace pgsdk::test {
namespace {

// Runs rounds of all ranks on real links, with no engine.
struct Team {
  struct Member {
    Member(int rank, Links own)
        : links(std::move(own)), planner(rank, Topology(links.size(), {})) {}

    Links links;
    Planner planner;
    Workspace workspace;
    HostExchange exchange{planner.everyone(), size_t(planner.rank()), true, links, workspace};
    Progress progress = Progress::kBlocked;
  };

  Team(Random& random, int size) : random(random) {
    for (Links& links : mesh_of(Medium::kShm, size, size)) {
      members.push_back(std::make_unique<Member>(members.size(), std::move(links)));
    }
    for (bool moved = true; std::exchange(moved, false);) {
      for (const auto& member : members) {
        HostSegment& segment = member->exchange.segment();
        moved |= segment.state() == HostSegment::State::kClosed && segment.open_some();
      }
    }
    for (int rank = 0; rank < size; ++rank)
      CHECK(segment(rank).state() == HostSegment::State::kOpen);
  }

  HostSegment& segment(int rank) { return members[rank]->exchange.segment(); }

  void start(int rank, const Call& call) {
    const auto& collective = static_cast<const Collective&>(*call.operation);
    Member& member = *members[rank];
    member.planner.clear_rounds();
    member.planner.root = collective.root();
    const Collective::Part& part = collective.parts()[0];
    algorithms::select(member.planner, collective.kind(), part).plan(member.planner, part);
    Plan& plan = member.planner.next_round(Track::kMain);
    plan.clear_own_edge();
    member.exchange.start(plan, collective.fingerprint());
    member.progress = Progress::kBlocked;
  }

  // Gives how the round has ended, which must be the same on all ranks.
  Progress run(const Calls& calls) {
    for (size_t rank = 0; rank < calls.size(); ++rank) start(rank, *calls[rank]);
    const auto runs = [](const auto& member) { return member->progress <= Progress::kMoved; };
    for (int turn = 0; std::ranges::any_of(members, runs); ++turn) {
      CHECK(turn < 100000, "it hangs");
      const auto& member = members[random.below(members.size())];
      if (runs(member)) member->progress = member->exchange.step();
    }
    for (const auto& member : members) CHECK(member->progress == members[0]->progress);
    return members[0]->progress;
  }

  Random& random;
  std::vector<std::unique_ptr<Member>> members;
};

// Each rank has a wide and a narrow vector, whose values differ from all others.
struct Vectors {
  Vectors(int size, size_t piece)
      : size(size), piece(piece), wide(size, std::vector<uint32_t>(size * piece)), narrow(size) {
    for (int rank = 0; rank < size; ++rank) {
      std::iota(wide[rank].begin(), wide[rank].end(), first_of(rank));
      narrow[rank].assign(wide[rank].begin(), wide[rank].begin() + piece);
    }
  }

  static uint32_t first_of(int rank) { return 10000019U * rank; }
  static Array array_of(std::vector<uint32_t>& values) {
    return {values.data(), kUint32, Shape{std::ssize(values)}};
  }

  template <typename Make>
  Calls calls(const Make& make) {
    const Calls made = new_calls(size);
    for (int rank = 0; rank < size; ++rank) {
      make(made[rank]->collective({rank, size}), array_of(wide[rank]), array_of(narrow[rank]));
    }
    return made;
  }

  uint32_t sum_at(size_t index) const { return first_of(size * (size - 1) / 2) + (size * index); }

  template <typename Expected>
  static bool hold(const std::vector<uint32_t>& values, const Expected& expected) {
    size_t index = 0;
    return std::ranges::all_of(values, [&](uint32_t value) { return value == expected(index++); });
  }

  int size;
  size_t piece;
  std::vector<std::vector<uint32_t>> wide, narrow;
};

TEST(collectives_of_many_supersteps_are_right, 5) {
  const int size = random.pick({3, 7, 11});
  const size_t piece = random.between(1, 400000 / size);
  const int root = random.below(size);
  Team team(random, size);
  using enum ReduceOp;
  const auto check = [&](const auto& make, const auto& is_right) {
    Vectors vectors(size, piece);
    CHECK(team.run(vectors.calls(make)) == Progress::kDone);
    for (int rank = 0; rank < size; ++rank) CHECK(is_right(vectors, rank));
  };
  check([&](Caller call, Array wide, Array) { call.allreduce({wide}, kSum); },
        [&](Vectors& v, int rank) {
          return v.hold(v.wide[rank], [&](size_t i) { return v.sum_at(i); });
        });
  check([&](Caller call, Array wide, Array) { call.broadcast({wide}, root); },
        [&](Vectors& v, int rank) {
          return v.hold(v.wide[rank], [&](size_t i) { return v.first_of(root) + i; });
        });
  check([&](Caller call, Array wide, Array) { call.reduce({wide}, root, kSum); },
        [&](Vectors& v, int rank) {
          return v.hold(v.wide[rank], [&](size_t i) {
            return rank == root ? v.sum_at(i) : v.first_of(rank) + i;
          });
        });
  check([&](Caller call, Array wide, Array narrow) { call.allgather({wide}, narrow); },
        [&](Vectors& v, int rank) {
          return v.hold(v.wide[rank],
                        [&](size_t i) { return v.first_of(i / piece) + (i % piece); });
        });
  check([&](Caller call, Array wide, Array narrow) { call.reduce_scatter(narrow, {wide}, kSum); },
        [&](Vectors& v, int rank) {
          return v.hold(v.narrow[rank], [&](size_t i) { return v.sum_at((rank * piece) + i); });
        });
}

TEST(strided_and_uneven_pieces_of_several_supersteps_are_right, 8) {
  const int size = random.between(3, 5);
  std::list<Engine> engines;
  for (Links& links : mesh_of(Medium::kShm, size, size)) {
    engines.emplace_back("test", engines.size(), std::move(links)).thread_pool().helpers = 1;
  }
  const Kind kind = random.pick({Kind::kAllreduce, Kind::kReduceScatter, Kind::kAlltoallLists});
  const Calls calls =
      random_collective(random, size, kind == Kind::kAllreduce ? 100000 : 30000, kind);
  for (int rank = 0; Engine& engine : engines) engine.submit(calls[rank++]->operation, {});
  while (!std::ranges::all_of(engines, &Engine::idle)) {
    std::next(engines.begin(), random.below(size))->advance({});
  }
  for (const auto& call : calls) {
    check_success(call->operation->failure());
    call->retire(nullptr);
  }
}

TEST(one_ranks_large_shared_tensor_sends_all_to_their_links_with_nothing_written, 3) {
  const int size = 3;
  const int owner = random.below(size);
  Team team(random, size);
  Vectors vectors(size, kMiB / 4);
  const Region region(Region::kHeaderBytes, Region::Use::kTensors);
  const Calls calls = vectors.calls([&](Caller call, Array wide, Array) {
    if (call.membership.rank == owner) wide.region = &region;
    call.allreduce({wide}, ReduceOp::kSum);
  });
  CHECK(team.run(calls) == Progress::kDeclined);
  CHECK(vectors.wide == Vectors(size, kMiB / 4).wide);
}

TEST(large_pieces_that_are_uneven_or_have_one_reader_go_over_links, 1) {
  Team team(random, 3);
  Vectors in(3, kMiB / 4);
  Vectors out = in;
  const auto outcome = [&](const auto& make) {
    return team.run(out.calls([&](Caller call, Array wide, Array narrow) {
      make(call, Vectors::array_of(in.wide[call.membership.rank]), wide, narrow);
    }));
  };
  CHECK(outcome([](Caller call, Array input, Array wide, Array) {
          call.alltoall({wide}, {input}, Splits());
        }) == Progress::kDeclined);
  CHECK(outcome([&](Caller call, Array input, Array, Array narrow) {
          const auto sized = [&](const Array& array, int rank) {
            return Array(array.data, kUint32, Shape{rank == 0 ? 5 : int64_t(in.piece)});
          };
          call.reduce_scatter(sized(narrow, call.membership.rank),
                              {sized(input, 0), sized(input, 1), sized(input, 2)}, ReduceOp::kSum);
        }) == Progress::kDeclined);
}

TEST(a_sleeper_is_woken_once_the_last_member_has_posted, 20) {
  const int size = random.between(3, 6);
  Team team(random, size);
  Ranks order(size);
  std::iota(order.begin(), order.end(), 0);
  random.shuffle(order);
  const int sleeper = order[0];
  const auto sleep = [&] {
    std::vector<pollfd> events;
    for (const auto& link : team.members[sleeper]->links) {
      if (link) link->refresh(), link->arm(false, events);
    }
    team.segment(sleeper).arm();
    return events;
  };
  team.segment(sleeper).post({});
  std::vector<pollfd> events = sleep();
  CHECK(poll(events.data(), events.size(), 0) == 0);
  for (int posted = 1; posted < size; ++posted) {
    team.segment(order[posted]).post({});
    const bool woken = poll(events.data(), events.size(), 0) > 0;
    CHECK(woken || posted < size - 1);
    if (woken) events = sleep();
  }
  CHECK(team.segment(sleeper).collect());
}

TEST(garbage_in_a_header_ends_cleanly, 200) {
  Team team(random, 3);
  const Calls calls =
      random_collective(random, 3, 300, static_cast<Kind>(random.between(1, kKindCount - 1)));
  const auto& own = static_cast<const Collective&>(*calls[0]->operation);
  team.start(0, *calls[0]);
  const auto garbage = [&] { return random.bits() >> random.below(64); };
  try {
    Progress progress = team.members[0]->exchange.step();
    for (int superstep = 0; superstep < 4 && progress <= Progress::kMoved; ++superstep) {
      for (const int rank : {1, 2}) {
        HostSegment::Header header{own.fingerprint().digest,
                                   rank == 1 ? -own.fingerprint().balance : 0};
        for (HostSegment::Layout& layout : header.slots) {
          layout = {garbage(), uint32_t(garbage()), uint32_t(garbage() * random.below(2))};
        }
        team.segment(rank).post(header);
      }
      progress = team.members[0]->exchange.step();
      CHECK(progress == Progress::kMoved || progress == Progress::kDone);
    }
  } catch (const ProtocolError& error) {
    CHECK(error.peer() == 1 || error.peer() == 2);
  }
}

TEST(a_rank_has_a_segment_for_its_host_and_one_for_its_team, 1) {
  using Teams = std::vector<Ranks>;
  CHECK(Topology(2, {}).segment_teams(0).empty());
  CHECK(Topology(5, {0, 1, 0, 1, 0}).segment_teams(1).empty());
  CHECK(Topology(5, {0, 1, 0, 1, 0}).segment_teams(2) == (Teams{{0, 2, 4}}));
  CHECK(Topology(6, {}, {0, 1, 0, 1, 0, 1}).segment_teams(3) ==
        (Teams{{0, 1, 2, 3, 4, 5}, {1, 3, 5}}));
  CHECK(Topology(7, {0, 0, 0, 0, 0, 0, 1}, {0, 1, 0, 1, 0, 1, 0}).segment_teams(3) ==
        (Teams{{1, 3, 5}}));
  const Teams teams = Topology(128, {}).segment_teams(20);
  CHECK(teams.size() == 1 && teams[0].front() == 16 && teams[0].back() == 31);
}

}  // namespace
}  // namespace pgsdk::test
