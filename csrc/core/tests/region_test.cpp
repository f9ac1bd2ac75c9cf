// Memory that peers read where it lies.
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/engine/engine.h"
#include "core/memory/region_pool.h"
#include "core/tests/call.h"
#include "core/tests/wiring.h"

namespace pgsdk::test {
namespace {

using Block = std::unique_ptr<RegionPool::Block>;

// A container may refuse the call, and qemu lacks it.
void skip_unless_memory_can_be_fetched() {
  const iovec nothing{};
  if (process_vm_readv(getpid(), &nothing, 1, &nothing, 1, 0) != 0) {
    skip_test("process_vm_readv is refused here");
  }
}

TEST(a_pool_never_hands_memory_out_twice_and_uses_it_again, 10) {
  const auto pool = std::make_shared<RegionPool>();
  std::vector<std::pair<Block, size_t>> held;
  for (int turn = 0; turn < 200; ++turn) {
    if (!held.empty() && random.one_in(2)) held.erase(held.begin() + random.below(held.size()));
    const size_t bytes = random.between(1, random.pick({100, 1 << 20, 80 << 20}));
    Block block = pool->allocate(bytes);
    const Region& region = *block->region();
    CHECK(block->data() > region.base() && block->data() + bytes <= region.base() + region.bytes());
    for (const auto& [other, length] : held) {
      CHECK(block->data() + bytes <= other->data() || other->data() + length <= block->data());
    }
    held.emplace_back(std::move(block), bytes);
  }
  held.clear();
  const std::byte* first = pool->allocate(64 * kMiB)->data();
  CHECK(pool->allocate(64 * kMiB)->data() == first);
}

// Two engines over shared memory. Rank 1 ends up with threes, some of which rank 0 exposes.
struct ExposingPair {
  // From a region, it ends with a piece that is too small to be exposed.
  static constexpr int64_t kCount = (2 * kMaxChunk / 4) + 1024;

  explicit ExposingPair(Random& random) : in_region(random.one_in(2)), kind(random.below(3)) {
    auto ends = link_pair(Medium::kShm, 0, 1, 2, false);
    for (int rank = 0; rank < 2; ++rank) {
      Links links(2);
      links[1 - rank] = std::move(ends[rank]);
      engines[rank] = std::make_unique<Engine>("pair", rank, std::move(links));
      blocks[rank] = pool->allocate(2 * kCount * 4);
    }
    // Links find out during their first large transfer that they can fetch.
    start();
    while (!calls[0]->done() || !calls[1]->done()) engines[random.below(2)]->advance({});
    start();
  }

  void start() {
    for (int rank = 0; rank < 2; ++rank) {
      const auto array = [&](int64_t offset, int64_t count) {
        Array made(blocks[rank]->data() + (offset * 4), kUint32, Shape{count});
        if (in_region) made.region = blocks[rank]->region();
        return made;
      };
      const Membership membership{rank, 2};
      const auto submit = [&](std::shared_ptr<Operation> operation) {
        operation->timeout = 60s;
        engines[rank]->submit(calls[rank] = std::move(operation), {});
      };
      std::ranges::fill(values(rank), kind == 0 ? rank + 1 : 3 * (1 - rank));
      if (kind == 2) {
        using enum Operation::Type;
        // Only a rank with more to do has its ordinary memory fetched.
        submit(std::make_shared<Transfer>(kRecv, membership, array(kCount, 1), 1 - rank, 1));
        submit(std::make_shared<Transfer>(rank == 0 ? kSend : kRecv, membership, array(0, kCount),
                                          1 - rank, 0));
        continue;
      }
      std::shared_ptr<Operation> call;
      Caller caller{membership, call};
      kind == 0 ? caller.allreduce({array(0, kCount)}, ReduceOp::kSum)
                : caller.allgather({array(0, 2 * kCount)}, array(rank * kCount, kCount));
      submit(call);
    }
  }

  std::span<uint32_t> values(int rank) {
    return {reinterpret_cast<uint32_t*>(blocks[rank]->data()), kCount};
  }

  SeparateCores cores;
  bool in_region;
  int kind;
  std::shared_ptr<RegionPool> pool = std::make_shared<RegionPool>();
  Block blocks[2];
  std::shared_ptr<Operation> calls[2];
  std::unique_ptr<Engine> engines[2];
};

TEST(what_a_rank_writes_after_giving_up_never_passes_for_a_result, 150) {
  ExposingPair pair(random);
  for (int steps = random.below(16); steps > 0; --steps) pair.engines[random.below(2)]->advance({});
  pair.engines[0]->abort("gave up");
  std::ranges::fill(pair.values(0), 77);
  if (random.one_in(2)) pair.pool.reset(), pair.blocks[0].reset();
  for (int steps = 0; steps < 20; ++steps) pair.engines[1]->advance({});
  pair.engines[1]->check_peers(TimePoint(1s));
  pair.engines[1]->check_peers(TimePoint(2s));
  CHECK(pair.calls[1]->done());
  if (pair.calls[1]->failure())
    return check_failure(pair.calls[1]->failure(), Cause::kAborted, {0});
  CHECK(std::ranges::count(pair.values(1), 3) == ExposingPair::kCount);
}

TEST(a_sender_is_not_done_until_its_memory_has_been_read, 40) {
  skip_unless_memory_can_be_fetched();
  ExposingPair pair(random);
  while (!pair.calls[0]->done()) pair.engines[random.one_in(5) ? 1 : 0]->advance({});
  std::ranges::fill(pair.values(0), 77);
  while (!pair.calls[1]->done()) pair.engines[1]->advance({});
  check_success(pair.calls[1]->failure());
  CHECK((pair.cores.fetched > 0) == (!pair.in_region && pair.kind != 0));
  CHECK(std::ranges::count(pair.values(1), 3) == ExposingPair::kCount);
}

// Three engines over shared memory, which have found out that they can fetch.
struct FetchingTrio {
  explicit FetchingTrio(Random& random) : random(random) {
    skip_unless_memory_can_be_fetched();
    std::vector<Links> mesh = mesh_of(Medium::kShm, 3, 3);
    Topology topology(3, {});
    topology.has_segments = false;
    for (int rank = 0; rank < 3; ++rank) {
      engines[rank] =
          std::make_unique<Engine>("trio", rank, std::move(mesh[rank]), Liveness(), topology);
    }
    alltoall(kMaxChunk / 4, 1);
    cores.fetched = 0;
  }

  // Its elements lie `stride` apart. With a `first`, they count up from that.
  Array array(int64_t count, int64_t stride, std::optional<uint32_t> first = {}) {
    std::vector<uint32_t>& values = memory.emplace_back(count * stride);
    if (first) std::iota(values.begin(), values.end(), *first);
    return {values.data(), kUint32, Shape{count}, stride > 1 ? Shape{stride} : Shape{}};
  }

  static bool counts_up(const Array& array) {
    const auto* values = reinterpret_cast<const uint32_t*>(array.data);
    for (size_t i = 0; i < array.count(); ++i) {
      if (values[i * (array.contiguous() ? 1 : array.strides[0])] != i) return false;
    }
    return true;
  }

  std::shared_ptr<Operation> submit(int rank, std::shared_ptr<Operation> operation) {
    operation->timeout = 60s;
    engines[rank]->submit(operation, {});
    return operation;
  }

  void finish(const std::shared_ptr<Operation>& operation) {
    while (!operation->done()) engines[random.below(3)]->advance({});
    check_success(operation->failure());
  }

  void alltoall(int64_t count, int64_t stride) {
    Operations calls;
    Arrays outputs;
    for (int rank = 0; rank < 3; ++rank) {
      std::shared_ptr<Operation> call;
      const Array input = array(3 * count, 1);
      for (int64_t i = 0; i < 3 * count; ++i) memory.back()[i] = (rank * count) + (i % count);
      Caller{{rank, 3}, call}.alltoall({outputs.emplace_back(array(3 * count, stride))}, {input},
                                       Splits());
      calls.push_back(submit(rank, call));
    }
    for (const auto& call : calls) finish(call);
    CHECK(std::ranges::all_of(outputs, counts_up));
  }

  // Rank 0 sends rank 1 `source`, with a recv pending so that it is fetched. Gives the recv.
  std::shared_ptr<Operation> send(const Array& source, const Array& target) {
    using enum Operation::Type;
    submit(0, std::make_shared<Transfer>(kRecv, Membership{0, 3}, array(1, 1), 2, 0));
    submit(0, std::make_shared<Transfer>(kSend, Membership{0, 3}, source, 1, 0));
    return submit(1, std::make_shared<Transfer>(kRecv, Membership{1, 3}, target, 0, 0));
  }

  Random& random;
  SeparateCores cores;
  std::list<std::vector<uint32_t>> memory;
  std::unique_ptr<Engine> engines[3];
};

TEST(pieces_are_fetched_from_several_peers_into_any_layout, 4) {
  FetchingTrio trio(random);
  const int64_t count = random.between(kMaxChunk / 4, kMaxFetch / 8);
  trio.alltoall(count, random.between(1, 2));
  CHECK(std::cmp_equal(trio.cores.fetched, 6 * 4 * count));
}

TEST(a_large_send_exposes_only_a_few_chunks_at_once, 2) {
  FetchingTrio trio(random);
  const int64_t count = (9 * kMiB / 4) + random.below(1000);
  const Array target = trio.array(count, random.between(1, 2));
  const auto recv = trio.send(trio.array(count, 1, 0), target);
  while (trio.cores.fetched == 0) trio.engines[random.below(2)]->advance({});
  while (trio.engines[1]->advance({})) {
  }
  CHECK(trio.cores.fetched <= 8 * kMiB && !recv->done());
  trio.finish(recv);
  CHECK(FetchingTrio::counts_up(target));
}

TEST(memory_that_is_fetched_in_parts_can_be_revoked, 8) {
  FetchingTrio trio(random);
  const Array source = trio.array(kMaxFetch / 2, 1, 0);
  const auto recv = trio.send(source, trio.array(kMaxFetch / 2, 2));
  while (trio.cores.fetched == 0) trio.engines[random.below(2)]->advance({});
  trio.engines[0]->abort("gave up");
  std::memset(source.data, 77, source.bytes);
  while (!recv->done()) trio.engines[1]->check_peers(TimePoint(1s));
  check_failure(recv->failure(), Cause::kAborted, {0});
}

}  // namespace
}  // namespace pgsdk::test
