// The real links, with no communicator above them.
#include <algorithm>
#include <thread>

#include "core/engine/engine.h"
#include "core/tests/call.h"
#include "core/tests/wiring.h"
#include "core/transport/shm/shm_transport.h"

namespace pgsdk::test {
namespace {

// Both ends make the same frame from its number.
std::vector<std::byte> body_of(uint64_t number, size_t max_body) {
  Random random(number);
  const size_t size = random.pick<size_t>({0, 32, 33, max_body, random.bits() % max_body});
  std::vector<std::byte> body(size, static_cast<std::byte>(number));
  if (size > 0) body[random.below(size)] = static_cast<std::byte>(random.bits());
  return body;
}

// Sends and takes frames on one lane. If `sleeps`, a lost wake-up is a hang.
void trade_frames(Link& link, Lane lane, uint64_t to_send, uint64_t to_take, bool sleeps) {
  const size_t most = std::min(link.transport()->max_bulk, 3 * link.max_body());
  uint64_t sent = 0;
  uint64_t taken = 0;
  const auto step = [&] {
    const uint64_t before = sent + taken;
    const std::vector<std::byte> body = body_of(sent, most);
    if (sent < to_send && link.can_send(lane, body.size())) {
      link.send(lane, {1, 2, sent++, 3}, body);
    }
    if (const std::optional<Frame> frame = link.peek(lane)) {
      CHECK(frame->head.first == taken && frame->head.second == 3);
      CHECK(std::ranges::equal(frame->body, body_of(taken++, most)));
      link.pop(lane);
    }
    return link.flush() || sent + taken > before;
  };
  while (sent < to_send || taken < to_take || !link.flushed(lane)) {
    if (step()) continue;
    if (!sleeps) {
      std::this_thread::yield();
      continue;
    }
    std::vector<pollfd> events;
    link.refresh();
    link.arm(true, events);
    if (!step()) CHECK(poll(events.data(), events.size(), 30000) > 0);
  }
}

void check_frames_cross(Random& random, Medium transport, bool sleeps) {
  const auto links =
      link_pair(transport, 0, 1, random.pick({16, 128, kMaxRanks}), true, random.between(1, 3));
  const Lane lane = random.pick({Lane::kCollective, Lane::kMessage});
  const uint64_t counts[] = {400, random.pick<uint64_t>({0, 20, 400})};
  on_threads(2, [&](int side) {
    trade_frames(*links[side], lane, counts[side], counts[1 - side], sleeps);
  });
}

// No socket is used, so nothing but the ring's own atomics orders the two threads.
TEST(shared_memory_orders_its_frames_by_itself, 10) {
  check_frames_cross(random, Medium::kShm, false);
}

TEST(shared_memory_wakes_a_sleeper, 10) { check_frames_cross(random, Medium::kShm, true); }

TEST(tcp_rejoins_frames_and_wakes_a_sleeper, 6) { check_frames_cross(random, Medium::kTcp, true); }

TEST(links_keep_to_the_memory_budget_at_every_size, 1) {
  for (int size = 2; size <= kMaxRanks; ++size) {
    // Each end pays for a half. The largest groups borrow from the budget of the sockets that they
    // do not have.
    CHECK(shm_segment_bytes(size) / 2 * (size - 1) <=
          kLinkBudget + (size > 512 ? 2 * kBulkBudget : 0));
    for (const Medium transport : {Medium::kShm, Medium::kTcp}) {
      const size_t max_body = link_pair(transport, 0, 1, size, false)[0]->max_body();
      CHECK(max_body > 0 && max_body % kCacheLine == 0 && max_body <= kMaxChunk);
    }
  }
}

TEST(a_reduction_sleeps_on_every_socket_that_it_needs, 1) {
  // With this many streams, a socket takes a whole frame at once.
  std::vector<Links> mesh = mesh_of(Medium::kTcp, 3, kMaxRanks, 8);
  const int64_t two_frames = 2 * mesh[0][1]->transport()->max_bulk;
  const TimePoint now{};
  const Calls calls = new_calls(3);
  std::deque<Engine> engines;
  for (int rank = 0; rank < 3; ++rank) {
    const Array array = calls[rank]->add(random, kUint8, {two_frames}).array();
    calls[rank]->collective({rank, 3}).reduce({array}, 0, ReduceOp::kSum);
    engines.emplace_back("test", rank, std::move(mesh[rank])).submit(calls[rank]->operation, now);
  }
  while (engines[0].advance(now) || engines[0].check_peers(now)) {
  }
  // One rank's second frame comes just before the root goes to sleep, and the other's just after.
  engines[1].advance(now);
  std::vector<pollfd> events;
  CHECK(!engines[0].arm(events, now));
  engines[2].advance(now);
  CHECK(poll(events.data(), events.size(), 0) > 0);
}

// A plan would need memory, the first time.
TEST(a_small_collective_needs_no_plan, 1) {
  auto [near, far] = link_pair(Medium::kShm, 0, 1, 2, false);
  std::array<Links, 2> links{Links(2), Links(2)};
  links[0][1] = std::move(near);
  links[1][0] = std::move(far);
  std::array<uint32_t, 2> values{2, 3};
  std::array<Call, 2> calls;
  Workspace workspace;
  std::list<Schedule> schedules;
  for (int rank = 0; rank < 2; ++rank) {
    const Array array(&values[rank], kUint32, Shape{1});
    const Collective& call = calls[rank].collective({rank, 2}).allreduce({array}, ReduceOp::kSum);
    Schedule& schedule = schedules.emplace_back(rank, Topology(2, {}), links[rank], workspace);
    const FailingAllocations failing(0, 1);
    CHECK(FailingAllocations::survived([&] { schedule.start(call), schedule.step(); }));
  }
  CHECK(schedules.front().step() == Progress::kDone && values[0] == 5 && values[1] == 5);
}

}  // namespace
}  // namespace pgsdk::test
