// Spare cores. Only the results and the bytes that helpers take are checked, and not the time.
#include <algorithm>

#include "core/engine/engine.h"
#include "core/tests/call.h"
#include "core/tests/wiring.h"

namespace pgsdk::test {
namespace {

TEST(each_byte_goes_to_exactly_one_thread, 4) {
  ThreadPool pool;
  pool.helpers = random.between(1, 3);
  for (int job = 0; job < 20; ++job) {
    std::vector<uint8_t> visits(random.below(kMaxChunk));
    pool.for_each_slice(visits.size(), [&](size_t offset, size_t length) {
      for (uint8_t& count : std::span(visits).subspan(offset, length)) ++count;
    });
    CHECK(std::ranges::count(visits, 1) == std::ssize(visits));
  }
}

TEST(each_byte_of_each_row_goes_to_exactly_one_thread, 20) {
  ThreadPool pool;
  pool.helpers = random.between(0, 2);
  const size_t width = kCacheLine * random.below(random.pick({4, 1000}));
  std::vector rows(random.below(20), std::vector<uint8_t>(width));
  pool.for_each_row(rows.size(), width, [&](size_t row, size_t offset, size_t length) {
    for (size_t at = offset; at < offset + length; ++at) ++rows.at(row).at(at);
  });
  CHECK(std::ranges::count(rows, std::vector<uint8_t>(width, 1)) == std::ssize(rows));
}

TEST(helpers_take_slices_while_the_caller_is_busy, 2) {
  ThreadPool pool;
  pool.helpers = 1;
  const auto caller = std::this_thread::get_id();
  std::atomic<size_t> elsewhere = 0;
  pool.for_each_slice(kMaxChunk, [&](size_t, size_t length) {
    if (std::this_thread::get_id() != caller) elsewhere += length;
    while (elsewhere < kMaxChunk - ThreadPool::kSlice && std::this_thread::get_id() == caller) {
      std::this_thread::yield();
    }
  });
  CHECK(pool.bytes_helped() == elsewhere && elsewhere >= kMaxChunk - ThreadPool::kSlice);
}

TEST(helpers_change_no_bit_of_a_sum, 4) {
  const int size = random.pick({2, 5});
  std::vector<std::vector<float>> inputs(size, std::vector<float>(kMiB / 4));
  std::vector<float> sum(kMiB / 4);
  for (auto& input : inputs) {
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += input[i] = random.below(1000000) / 7.0F;
  }
  std::list<Engine> engines;
  for (Links& links : mesh_of(Medium::kShm, size, size)) {
    engines.emplace_back("test", engines.size(), std::move(links)).thread_pool().helpers = 2;
  }
  // Whether a helper gets a slice is up to the scheduler, so this goes on until one has.
  while (engines.front().thread_pool().bytes_helped() == 0) {
    std::vector<std::vector<float>> values = inputs;
    const Calls calls = new_calls(size);
    for (int rank = 0; Engine& engine : engines) {
      const Array array(values[rank].data(), kFloat32, Shape{std::ssize(sum)});
      calls[rank]->collective({rank, size}).allreduce({array}, ReduceOp::kSum).timeout = 60s;
      engine.submit(calls[rank++]->operation, {});
    }
    while (!std::ranges::all_of(engines, &Engine::idle)) {
      for (Engine& engine : engines) engine.advance({});
    }
    CHECK(std::ranges::count(values, sum) == size);
  }
}

}  // namespace
}  // namespace pgsdk::test
