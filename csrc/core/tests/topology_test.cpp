// Groups that span hosts or have many ranks: their results, and what they send to get them.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <numeric>

#include "core/reduce/narrow_float.h"
#include "core/tests/lockstep.h"
#include "core/tests/simulator.h"

namespace pgsdk::test {
namespace {

// A host's ranks take its NUMA nodes in turn.
Topology even_hosts(int size, int ranks_a_host, int numa_nodes = 1) {
  std::vector<int> hosts(size), nodes(size);
  for (int rank = 0; rank < size; ++rank) hosts[rank] = rank / ranks_a_host;
  for (int rank = 0; rank < size; ++rank) nodes[rank] = rank % numa_nodes;
  return {size, hosts, nodes};
}

// Has each rank make the call that `make(call, rank)` lays out.
template <typename Make>
Traffic run(const Topology& topology, const Make& make) {
  Operations owned(topology.size());
  std::vector<Collective*> calls;
  for (int rank = 0; rank < topology.size(); ++rank) {
    Caller caller{{rank, topology.size()}, owned[rank]};
    make(caller, rank);
    calls.push_back(static_cast<Collective*>(owned[rank].get()));
  }
  return run_in_lockstep(topology, calls);
}

template <typename T>
Array array_of(std::vector<T>& values, DType dtype) {
  return {values.data(), dtype, Shape{std::ssize(values)}};
}

TEST(partners_are_mutual_and_join_all_ranks_up, 100) {
  const int size = random.between(1, 200);
  const Topology topology(size, random_hosts(random, size));
  std::vector<Ranks> partners;
  for (int rank = 0; rank < size; ++rank) partners.push_back(topology.partners(rank));
  Ranks reached{0};
  for (size_t next = 0; next < reached.size(); ++next) {
    for (const int peer : partners[reached[next]]) {
      CHECK(std::ranges::count(partners[peer], reached[next]) == 1);
      if (std::ranges::count(reached, peer) == 0) reached.push_back(peer);
    }
  }
  CHECK(std::ssize(reached) == size);
}

TEST(every_collective_matches_on_any_hosts, 12) {
  for (int kind = 0; kind < kKindCount; ++kind) {
    const int size = random.between(2, kind <= static_cast<int>(Kind::kReduce) ? 24 : 11);
    Simulator sim(random, size, random_hosts(random, size));
    const int most = kind <= static_cast<int>(Kind::kReduce) ? random.pick({9, 4000}) : 60;
    sim.issue(random_collective(random, size, most, static_cast<Kind>(kind), false));
    sim.issue(random_collective(random, size, 10, std::nullopt, false));
    sim.settle();
    sim.check_all_succeeded();
  }
}

TEST(collectives_of_several_segments_match_on_any_hosts, 2) {
  for (const Kind kind : {Kind::kBroadcast, Kind::kReduce, Kind::kReduceScatter}) {
    const Topology topology(5, random.pick<Ranks>({{0, 1, 2, 1, 3}, {0, 0, 1, 1, 0}}));
    const int most = kind == Kind::kReduceScatter ? 90000 : 300000;
    const Calls calls = random_collective(random, 5, most, kind, false);
    std::vector<Collective*> collectives;
    for (const auto& call : calls)
      collectives.push_back(static_cast<Collective*>(call->operation.get()));
    run_in_lockstep(topology, collectives);
    for (const auto& call : calls) call->retire(nullptr);
  }
}

TEST(an_allreduce_whose_segments_overlap_is_right_and_crosses_once, 3) {
  const Topology topology(4, random.pick<Ranks>({{0, 0, 1, 1}, {0, 1, 1, 1}, {0, 1, 0, 2}}));
  const size_t count = random.between(2 * kMiB, 4 * kMiB);
  std::vector values(4, std::vector<uint32_t>(count));
  for (uint32_t rank = 0; rank < 4; ++rank) {
    std::iota(values[rank].begin(), values[rank].end(), rank);
  }
  const Traffic traffic = run(topology, [&](Caller& call, int rank) {
    call.allreduce({array_of(values[rank], kUint32)}, ReduceOp::kSum);
  });
  size_t wrong = 0;
  for (size_t i = 0; i < count; ++i) wrong += values[0][i] != (4 * i) + 6;
  CHECK(wrong == 0 && std::ranges::count(values, values[0]) == 4);
  const size_t hosts = topology.ranks_by_host().size();
  CHECK(std::reduce(traffic.bytes_leaving.begin(), traffic.bytes_leaving.end()) ==
        2 * (hosts - 1) * 4 * count);
}

TEST(a_tensor_leaves_a_host_only_as_often_as_it_must, 6) {
  const size_t hosts = random.pick({2, 4});
  const int size = hosts * random.pick({2, 4});
  const Topology topology = even_hosts(size, size / hosts);
  const size_t bytes = 128 * kKiB;
  std::vector<std::vector<uint8_t>> wide(size, std::vector<uint8_t>(bytes));
  std::vector<std::vector<uint8_t>> narrow(size, std::vector<uint8_t>(bytes / size));
  const auto all = [&](int rank) { return Arrays{array_of(wide[rank], kUint8)}; };
  const auto own = [&](int rank) { return array_of(narrow[rank], kUint8); };
  const auto each = [&](size_t count) { return std::vector<size_t>(hosts, count); };
  const auto leaving = [&](const auto& make) { return run(topology, make).bytes_leaving; };
  const auto total = [](const auto& counts) { return std::reduce(counts.begin(), counts.end()); };
  const size_t share = bytes / hosts * (hosts - 1);
  const int root = random.below(size);
  using C = Caller;
  using enum ReduceOp;
  CHECK(leaving([&](C& c, int r) { c.allreduce(all(r), kSum); }) == each(2 * share));
  CHECK(leaving([&](C& c, int r) { c.allgather(all(r), own(r)); }) == each(share));
  CHECK(leaving([&](C& c, int r) { c.reduce_scatter(own(r), all(r), kSum); }) == each(share));
  const auto reduced = leaving([&](C& c, int r) { c.reduce(all(r), root, kSum); });
  CHECK(total(reduced) == (hosts - 1) * bytes && std::ranges::max(reduced) == bytes);
  const auto spread = leaving([&](C& c, int r) { c.broadcast(all(r), root); });
  CHECK(total(spread) == (hosts - 1) * bytes && std::ranges::max(spread) == bytes);
}

TEST(a_large_tensor_crosses_between_numa_nodes_only_as_often_as_it_must, 2) {
  const int size = random.pick({4, 8});
  const size_t bytes = kMiB;
  std::vector<std::vector<uint8_t>> wide, narrow;
  const auto crossing = [&](int ranks_a_host, const auto& make) {
    wide.assign(size, {}), narrow.assign(size, {});
    for (int rank = 0; rank < size; ++rank) {
      wide[rank].assign(bytes, rank + 1), narrow[rank].assign(bytes / size, rank + 1);
    }
    return run(even_hosts(size, ranks_a_host, 2), make).bytes_between_numa_nodes;
  };
  const auto all = [&](int rank) { return Arrays{array_of(wide[rank], kUint8)}; };
  const auto own = [&](int rank) { return array_of(narrow[rank], kUint8); };
  const auto hold = [&](const auto& values, int expected) {
    return std::ranges::count(values, expected) == std::ssize(values);
  };
  const int root = random.below(size);
  const int sum = size * (size + 1) / 2;
  using C = Caller;
  using enum ReduceOp;
  for (const int ranks_a_host : {4, size}) {
    const size_t crossed = crossing(ranks_a_host, [&](C& c, int r) { c.allreduce(all(r), kSum); });
    CHECK(crossed == 2 * bytes * (size / ranks_a_host) && hold(wide[root], sum));
  }
  CHECK(crossing(size, [&](C& c, int r) { c.broadcast(all(r), root); }) == bytes);
  for (const auto& values : wide) CHECK(hold(values, root + 1));
  CHECK(crossing(size, [&](C& c, int r) { c.reduce(all(r), root, kSum); }) == bytes);
  CHECK(hold(wide[root], sum));
  CHECK(crossing(size, [&](C& c, int r) { c.reduce_scatter(own(r), all(r), kSum); }) == bytes);
  for (const auto& values : narrow) CHECK(hold(values, sum));
  CHECK(crossing(size, [&](C& c, int r) { c.allgather(all(r), own(r)); }) == bytes);
  for (int rank = 0; rank < size; ++rank) {
    CHECK(hold(std::span(wide[root]).subspan(rank * bytes / size, bytes / size), rank + 1));
  }
}

TEST(numa_nodes_count_only_if_the_ranks_are_spread_evenly, 1) {
  CHECK(Topology(4, {}, {0, 1, 1, 0}).spans_numa_nodes());
  CHECK(!Topology(4, {}, {0, 1, 1, 1}).spans_numa_nodes());
  CHECK(!Topology(2, {}, {0, 1}).spans_numa_nodes());
  CHECK(!Topology(4, {0, 0, 1, 1}, {0, 0, 1, 1}).spans_numa_nodes());
  CHECK(!Topology(4, {}, {0, 1, 1, 0}).among({0, 1, 2}).spans_numa_nodes());
}

TEST(a_host_with_many_ranks_copies_what_all_read_only_once, 3) {
  const int size = random.pick({5, 17, 70});
  const size_t bytes = 300 * kKiB;
  std::vector values(size, std::vector<uint8_t>(bytes, 1));
  const auto all = [&](int rank) { return Arrays{array_of(values[rank], kUint8)}; };
  const Topology host(size, {});
  CHECK(run(host, [&](Caller& c, int r) { c.broadcast(all(r), 3); }).bytes_copied == bytes);
  const Traffic summed = run(host, [&](Caller& c, int r) { c.allreduce(all(r), ReduceOp::kSum); });
  CHECK(summed.bytes_copied <= bytes * 9 / 8);
  for (const auto& own : values) CHECK(std::ranges::count(own, size) == std::ssize(own));
}

TEST(a_round_with_more_sockets_than_its_window_ends, 6) {
  const int size = random.between(11, 20);
  Ranks hosts(size);
  std::iota(hosts.begin(), hosts.end(), 0);
  Simulator sim(random, size, hosts, 64);
  for (const Kind kind : {Kind::kAlltoallLists, Kind::kAllgather, Kind::kGather, Kind::kScatter}) {
    sim.issue(random_collective(random, size, 100, kind, false));
  }
  sim.settle();
  sim.check_all_succeeded();
}

TEST(an_average_of_float16_does_not_overflow_on_the_way, 20) {
  const int size = random.between(2, 40);
  const Topology topology(size, random_hosts(random, size));
  const DType dtype{Element::kFloat16, 2, "float16"};
  const size_t count = random.pick({3, 5000});
  std::vector values(size, std::vector(count, Float16::narrow(60000)));
  const bool everywhere = random.one_in(2);
  run(topology, [&](Caller& call, int rank) {
    const Arrays arrays{array_of(values[rank], dtype)};
    everywhere ? call.allreduce(arrays, ReduceOp::kAvg) : call.reduce(arrays, 0, ReduceOp::kAvg);
  });
  // A small allreduce is rounded once, and a large one by half a step of 32 on each level.
  const float slack = everywhere && count == 3 ? 0 : 32 * topology.levels(0, true).size();
  for (const uint16_t bits : values[0]) CHECK(std::abs(Float16::widen(bits) - 60000) <= slack);
  for (const auto& other : values) CHECK(!everywhere || other == values[0]);
}

TEST(compression_keeps_to_its_bound_and_all_ranks_get_the_same_bits, 16) {
  const int hosts = random.pick({2, 3, 10});
  const int size = hosts * random.between(1, 2);
  const Topology topology = even_hosts(size, size / hosts);
  const bool int8 = random.one_in(2);
  const size_t count = hosts == 2 && random.one_in(3) ? 1100001 : random.between(2049, 9000);
  std::vector values(size, std::vector<float>(count));
  std::vector<double> sums(count), magnitudes(count);
  for (auto& own : values) {
    for (size_t i = 0; i < count; ++i) {
      own[i] = random.between(-1000, 1000) / 1000.0F;
      sums[i] += own[i];
      magnitudes[i] += std::abs(own[i]);
    }
  }
  const bool average = random.one_in(2);
  const Traffic traffic = run(topology, [&](Caller& call, int rank) {
    call.allreduce({array_of(values[rank], kFloat32)}, average ? ReduceOp::kAvg : ReduceOp::kSum)
        .compress(int8 ? Compression::kInt8 : Compression::kBf16);
  });
  const int roundings = hosts <= 8 ? 2 : 3;
  for (size_t i = 0; i < count; ++i) {
    const double bound = roundings * (int8 ? size / 250.0 : magnitudes[i] / 250);
    CHECK(std::abs((values[0][i] * (average ? size : 1)) - sums[i]) <= bound);
  }
  for (const auto& other : values)
    CHECK(std::memcmp(other.data(), values[0].data(), 4 * count) == 0);
  // Each rank of a host may send each peer a last block that is mostly padding.
  const double plain = 2.0 * 4 * count;
  CHECK(hosts > 8 || std::ranges::max(traffic.bytes_leaving) <=
                         (plain / (int8 ? 3.75 : 2)) + (2 * size * kCacheLine));
}

TEST(scaled_int8_takes_extremes_and_spreads_what_is_not_finite_over_its_block, 1) {
  for (int set = 0; set <= static_cast<int>(best_instruction_set()); ++set) {
    const Codec codec = *Codec::of(Element::kScaledInt8, static_cast<InstructionSet>(set));
    std::vector<float> in(250), out(250);
    in[0] = -std::numeric_limits<float>::max();
    in[61] = std::numeric_limits<float>::infinity();
    in[121] = std::numeric_limits<float>::denorm_min();
    in[249] = std::numeric_limits<float>::quiet_NaN();
    std::vector<std::byte> packed(codec.bytes_for(in.size()));
    codec.encode(packed.data(), reinterpret_cast<std::byte*>(in.data()), in.size());
    codec.decode(reinterpret_cast<std::byte*>(out.data()), packed.data(), in.size());
    CHECK(std::abs((out[0] / in[0]) - 1) < 1e-6);
    for (size_t i = 1; i < out.size(); ++i) {
      CHECK(i / 60 == 1 || i / 60 == 4 ? std::isnan(out[i]) : out[i] == 0);
    }
  }
}

Traffic sum_of_ones(const Topology& topology, size_t bytes) {
  std::vector values(topology.size(), std::vector<uint32_t>(bytes / 4, 1));
  const Traffic traffic = run(topology, [&](Caller& call, int rank) {
    call.allreduce({array_of(values[rank], kUint32)}, ReduceOp::kSum);
  });
  for (const auto& own : values) CHECK(std::ranges::count(own, topology.size()) == std::ssize(own));
  return traffic;
}

TEST(rounds_and_links_grow_with_the_logarithm_of_the_size, 1) {
  for (const int size : {64, 150}) {
    for (const int ranks_a_host : {1, 8}) {
      for (const size_t bytes : {size_t{4}, 16 * kKiB}) {
        const Traffic traffic = sum_of_ones(even_hosts(size, ranks_a_host), bytes);
        const int levels = (std::bit_width<unsigned>(size - 1) + 2) / 3;
        CHECK(traffic.links <= 14U * levels && traffic.rounds <= 4 * levels);
      }
    }
  }
}

// With PGSDK_TEST_REPORT=1, it prints the table of benchmarks/README.md.
TEST(frames_keep_their_size_as_the_group_grows, 1) {
  const bool report = std::getenv("PGSDK_TEST_REPORT") != nullptr;
  const auto check = [&](int size, int ranks_a_host, size_t bytes) {
    const Traffic traffic =
        sum_of_ones(even_hosts(size, ranks_a_host, ranks_a_host > 64 ? 2 : 1), bytes);
    const size_t frame = std::max(traffic.largest_shared_frame, traffic.largest_tcp_frame);
    CHECK(ranks_a_host > 8 || frame >= std::min(bytes / 8, 64 * kKiB));
    if (!report) return;
    std::printf("| %d | %d | %zu | %d | %.2f | %zu | %zu | %zu | %.0f |\n", size, ranks_a_host,
                bytes, traffic.rounds, 1.0 * traffic.bytes / bytes, traffic.links,
                traffic.largest_shared_frame, traffic.largest_tcp_frame, traffic.seconds * 1e6);
  };
  if (!report) return check(64, 1, 256 * kKiB), check(64, 8, 256 * kKiB);
  std::puts(
      "| Ranks | Ranks a host | Bytes | Rounds | Bytes sent, in tensors | Links | Largest shared "
      "frame | Largest TCP frame | Modelled µs |\n|---|---|---|---|---|---|---|---|---|");
  for (const int size : {8, 128, kMaxRanks}) {
    for (const int ranks_a_host : {1, 8, 128}) {
      if (ranks_a_host <= size) check(size, ranks_a_host, 4), check(size, ranks_a_host, 2 * kMiB);
    }
  }
}

}  // namespace
}  // namespace pgsdk::test
