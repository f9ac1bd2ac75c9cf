// Chunks that are over a link's own buffers, on real links that are sized for a large group.
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <numeric>

#include "core/engine/engine.h"
#include "core/tests/call.h"
#include "core/tests/wiring.h"

namespace pgsdk::test {
namespace {

// Real engines, which one thread runs in a random order.
struct Engines {
  Engines(Random& random, Medium medium, int size, bool has_segments = false) : random(random) {
    Topology topology(size, {});
    topology.has_segments = has_segments;
    for (Links& links : mesh_of(medium, size, random.pick({16, kMaxRanks}))) {
      all.push_back(
          std::make_unique<Engine>("many", all.size(), std::move(links), Liveness(), topology));
    }
  }

  void submit(const Calls& calls) {
    for (size_t rank = 0; rank < calls.size(); ++rank)
      all[rank]->submit(calls[rank]->operation, {});
  }

  void finish(const Calls& calls, const Ranks& running) {
    const auto done = [](const auto& call) { return call->operation->done(); };
    for (int turn = 0; !std::ranges::all_of(calls, done); ++turn) {
      CHECK(turn < 1000000, "it hangs");
      // The first rank is slow, so that the others fill their outboxes with chunks for it.
      const int index = random.below(running.size());
      if (index > 0 || random.one_in(8)) all[running[index]]->advance({});
    }
  }

  void finish_and_check(const Calls& calls) {
    Ranks everyone(all.size());
    std::iota(everyone.begin(), everyone.end(), 0);
    finish(calls, everyone);
    for (const auto& call : calls) {
      check_success(call->operation->failure());
      call->retire(nullptr);
    }
  }

  Random& random;
  std::vector<std::unique_ptr<Engine>> all;
};

TEST(large_chunks_give_the_right_results, 6) {
  const int size = random.between(3, 5);
  Engines engines(random, random.pick({Medium::kShm, Medium::kShm, Medium::kTcp}), size);
  Calls all;
  for (int count = 0; count < 2; ++count) {
    const Calls calls = random_collective(random, size, random.pick({2000, 20000}));
    const Calls pair = random_transfer(random, size, count, 2, 0, random_shape(random, 20000));
    engines.submit(calls);
    engines.all[count]->submit(pair[0]->operation, {});
    engines.all[2]->submit(pair[1]->operation, {});
    all.insert(all.end(), calls.begin(), calls.end());
    all.insert(all.end(), pair.begin(), pair.end());
  }
  engines.finish_and_check(all);
}

struct Broadcast {
  Broadcast(int size, size_t count, uint32_t first) : values(size, std::vector<uint32_t>(count)) {
    std::iota(values[0].begin(), values[0].end(), first);
    for (int rank = 0; rank < size; ++rank) {
      const Array array(values[rank].data(), kUint32, Shape{std::ssize(values[rank])});
      calls.push_back(std::make_shared<Call>());
      calls[rank]->collective({rank, size}).broadcast({array}, 0).timeout = 60s;
    }
  }
  bool arrived() const { return std::ranges::count(values, values[0]) == std::ssize(values); }

  std::vector<std::vector<uint32_t>> values;
  Calls calls;
};

TEST(a_chunk_is_kept_until_its_slowest_reader_has_read_it, 3) {
  Engines engines(random, Medium::kShm, 4);
  const Broadcast broadcast(4, (3 * Outbox::kCapacity / 4) + random.below(1000), 7);
  engines.submit(broadcast.calls);
  engines.finish(broadcast.calls, {3, 0, 1, 2});
  CHECK(broadcast.arrived());
}

TEST(a_chunk_outlives_its_sender, 3) {
  Engines engines(random, Medium::kShm, 3);
  const Broadcast broadcast(3, Outbox::kCapacity / 4, 7);
  engines.submit(broadcast.calls);
  while (engines.all[0]->advance({})) {
  }
  CHECK(broadcast.calls[0]->operation->done() && !broadcast.calls[1]->operation->done());
  engines.all[0].reset();
  engines.finish(broadcast.calls, {1, 2});
  CHECK(broadcast.arrived());
}

// It limits the size of files, as the sanitizer needs descriptors of its own to check a type.
TEST(a_rank_that_can_make_no_segment_and_no_outbox_uses_its_links, 2) {
  Engines engines(random, Medium::kShm, 3, true);
  const Broadcast broadcast(3, 20000, 7);
  const Calls sums = random_collective(random, 3, 20000, Kind::kAllreduce);
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit none{0, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &none);
  engines.submit(broadcast.calls);
  engines.submit(sums);
  engines.finish(sums, {0, 1, 2});
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  engines.finish_and_check(sums);
  CHECK(broadcast.arrived());
}

}  // namespace
}  // namespace pgsdk::test
