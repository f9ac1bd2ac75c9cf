// Garbage from a peer gives a clean error that names it, or nothing.
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "core/tests/simulator.h"
#include "core/tests/wiring.h"
#include "core/transport/shm/shm_transport.h"
#include "core/transport/tcp/tcp_transport.h"

namespace pgsdk::test {
namespace {

// Small numbers and those at a limit get past more checks than random bits do.
uint64_t odd_number(Random& random) {
  return random.pick<uint64_t>(
      {0, 0, 0, 1, 1, 2, 3, 64, 65, 1U << 31U, INT64_MAX, UINT64_MAX, UINT64_MAX, random.bits()});
}

Head odd_head(Random& random) {
  return {static_cast<uint32_t>(random.below(16)), random.pick({0, 0, 1, -1}), odd_number(random),
          odd_number(random)};
}

// Often what a message of that kind should hold, or nearly.
std::string odd_body(Random& random, uint32_t kind) {
  MessageWriter writer;
  if (random.one_in(4)) {
    for (int left = random.below(8); left > 0; --left) writer.number(odd_number(random));
  } else if (kind == static_cast<uint32_t>(MessageKind::kLayout)) {
    writer.text("uint8").numbers(Shape{random.pick<int64_t>({8, 8, 0, INT64_MAX})});
  } else if (kind == static_cast<uint32_t>(MessageKind::kFailure)) {
    writer.number(random.below(6)).text("\x1b[2J").numbers(Ranks(random.below(3), 1));
  } else if (kind == static_cast<uint32_t>(MessageKind::kReport)) {
    Report report;
    report.called = random.one_in(2);
    report.issued = report.digest = odd_number(random);
    report.call = "\x1b[2J";
    return report.encode().substr(0, random.pick({1000, 1000, 50}));
  } else if (random.one_in(2)) {
    writer.number(random.bits());
  }
  return writer.take();
}

// Rank 0 of two, with work of each type pending.
class Target {
 public:
  Target(Random& random, std::unique_ptr<Transport> link)
      : engine_("fuzz", 0, links(std::move(link))) {
    const Array array = calls_[0]->add(random, kUint8, {200}).array();
    calls_[0]->collective({0, 2}).allreduce({array}, ReduceOp::kSum);
    calls_[1]->transfer(random, Operation::Type::kRecv, {0, 2}, 1, 0, kUint8, {8});
    calls_[2]->transfer(random, Operation::Type::kSend, {0, 2}, 1, 0, kUint8, {33000});
    for (const auto& call : calls_) engine_.submit(call->operation, now_);
  }

  // With which a frame is taken for part of the collective.
  uint64_t digest() const {
    return static_cast<Collective&>(*calls_[0]->operation).fingerprint().digest;
  }

  void run() {
    for (int steps = 0;; ++steps) {
      const bool advanced = engine_.advance(now_);
      if (!engine_.check_peers(now_) && !advanced) return;
      CHECK(steps < 10000);
    }
  }

  void check_ends_cleanly() {
    for (int timers = 0; run(), engine_.next_timer(now_) != kNever;
         now_ = engine_.next_timer(now_)) {
      CHECK(++timers < 1000);
    }
    for (const auto& call : calls_) CHECK(call->operation->done());
    if (!engine_.failure()) return;
    const std::string message = engine_.failure()->what();
    CHECK(message.find('\x1b') == std::string::npos && message.size() < 4 * kKiB);
    if (message.find("broke the protocol") == std::string::npos) return;
    check_failure(engine_.failure(), Cause::kPeer, {1});
  }

  const SharedFailure& failure() const { return engine_.failure(); }

 private:
  static Links links(std::unique_ptr<Transport> link) {
    Links links(2);
    links[1] = std::make_unique<Link>(std::move(link));
    return links;
  }

  Calls calls_ = new_calls(3);
  TimePoint now_{};
  Engine engine_;
};

// The test holds the other end of a link that hands over each frame at once.
struct Forger {
  explicit Forger(Random& random) : network{random} {
    cable.max_body = cable.max_bulk = 256;
    cable.capacity = SIZE_MAX;
    cable.most_delay_us = 0;
    link = make_sim_transport(cable, 1);
  }

  void post(Lane lane, const Head& head, const std::string& body = {}) {
    link->send(lane, head, std::as_bytes(std::span(body)));
  }

  Network network;
  Cable cable{network};
  std::unique_ptr<Transport> link;
};

TEST(garbage_messages_and_frames_end_cleanly, 1500) {
  Forger forger(random);
  Target target(random, make_sim_transport(forger.cable, 0));
  if (random.one_in(2)) {
    forger.post(Lane::kMessage, head_of(MessageKind::kLayout),
                MessageWriter().text("uint8").numbers(Shape{8}).take());
  }
  for (int left = random.between(1, 8); left > 0; --left) {
    const Head head = odd_head(random);
    if (random.one_in(4)) {
      const Head frame{head.kind % 4, random.below(2), random.one_in(3) ? 0 : target.digest(), 0};
      forger.post(Lane::kCollective, frame, std::string(random.pick({0, 1, 64, 200, 256}), 'x'));
    } else {
      forger.post(Lane::kMessage, head, odd_body(random, head.kind));
    }
    if (random.one_in(2)) target.run();
  }
  if (random.one_in(3)) forger.link.reset();
  target.check_ends_cleanly();
}

TEST(a_failure_message_with_no_ranks_and_the_highest_count_is_survived, 1) {
  Forger forger(random);
  Target target(random, make_sim_transport(forger.cable, 0));
  forger.post(Lane::kMessage, head_of(MessageKind::kFailure, UINT64_MAX),
              MessageWriter().number(2).text("odd").numbers(Ranks{}).take());
  forger.post(Lane::kMessage, head_of(MessageKind::kGoodbye));
  target.check_ends_cleanly();
  check_failure(target.failure(), Cause::kPeer, {}, "odd");
}

// Each would otherwise take memory, or hold the engine, for as long as it went on.
void check_flood_is_stopped(Random& random, const Head& head, size_t body_size) {
  Forger forger(random);
  Target target(random, make_sim_transport(forger.cable, 0));
  forger.post(Lane::kMessage, head_of(MessageKind::kLayout),
              MessageWriter().text("uint8").numbers(Shape{8}).take());
  for (int count = 0; count < 3000 && !target.failure(); ++count) {
    forger.post(Lane::kMessage, head, std::string(body_size, 'x'));
    target.run();
  }
  check_failure(target.failure(), Cause::kPeer, {1}, "broke the protocol");
}

TEST(a_flood_of_sends_is_stopped, 1) {
  check_flood_is_stopped(random, head_of(MessageKind::kEager, 0, 9), 8);
}

TEST(a_flood_of_queries_is_stopped, 1) {
  check_flood_is_stopped(random, head_of(MessageKind::kQuery), 0);
}

TEST(a_flood_of_fragments_is_stopped, 1) {
  for (const size_t size : {256, 0})
    check_flood_is_stopped(random, head_of(MessageKind::kFragment), size);
}

std::unique_ptr<Transport> over_tcp(int size, Descriptor collective, Descriptor messages) {
  std::vector<Descriptor> sockets;
  sockets.push_back(std::move(collective));
  sockets.push_back(std::move(messages));
  return make_tcp_transport(1, size, std::move(sockets));
}

TEST(garbage_on_a_tcp_lane_ends_cleanly, 400) {
  auto [collective, far_collective] = socket_pair(false);
  auto [messages, far_messages] = socket_pair(false);
  Target target(random, over_tcp(kMaxRanks, std::move(collective), std::move(messages)));
  const int fd = random.pick({far_collective.get(), far_messages.get()});
  std::string bytes;
  for (int left = random.between(1, 5); left > 0; --left) {
    const Head head = odd_head(random);
    const std::string body = odd_body(random, head.kind);
    bytes += MessageWriter().number(random.one_in(3) ? odd_number(random) : body.size()).take();
    bytes += std::string(reinterpret_cast<const char*>(&head), sizeof(head)) + body;
  }
  if (random.one_in(2)) bytes[random.below(bytes.size())] = static_cast<char>(random.bits());
  for (size_t at = 0; at < bytes.size(); target.run()) {
    const size_t length = std::min<size_t>(random.between(1, 60), bytes.size() - at);
    at += checked(send(fd, &bytes[at], length, MSG_NOSIGNAL), "sending");
  }
  if (random.one_in(2)) shutdown(fd, SHUT_WR);
  target.check_ends_cleanly();
  CHECK(target.failure());
}

TEST(an_oversized_tcp_frame_is_refused_with_the_limit, 1) {
  auto [collective, far_collective] = socket_pair(false);
  auto [messages, far_messages] = socket_pair(false);
  Target target(random, over_tcp(2, std::move(collective), std::move(messages)));
  const std::string header(32, '\xff');
  checked(send(far_messages.get(), header.data(), header.size(), MSG_NOSIGNAL), "sending");
  target.run();
  check_failure(target.failure(), Cause::kPeer, {1}, "the limit is " + std::to_string(kMaxChunk));
}

TEST(garbage_in_shared_memory_ends_cleanly, 400) {
  auto [near, far] = socket_pair(false);
  const size_t bytes = shm_segment_bytes(kMaxRanks);
  const Descriptor memory = memory_file(bytes);
  const auto forger = make_shm_transport(0, false, kMaxRanks, std::move(far), memory.get());
  Target target(random, make_shm_transport(1, true, kMaxRanks, std::move(near), memory.get()));
  for (int left = random.between(1, 12); left > 0; --left, target.run()) {
    const Lane lane = random.pick({Lane::kCollective, Lane::kMessage});
    const Head head = odd_head(random);
    const std::string body = odd_body(random, head.kind);
    if (forger->can_send(lane, body.size())) {
      forger->send(lane, head, std::as_bytes(std::span(body)));
    }
    // The counters and slots come first, and each starts a cache line.
    for (int words = random.below(30); words > 0; --words) {
      const auto word = static_cast<uint32_t>(odd_number(random));
      const int line = random.below(bytes / 4 / kCacheLine);
      const off_t at = (line * kCacheLine) + (random.below(3) * sizeof(word));
      checked(pwrite(memory.get(), &word, sizeof(word), at), "writing");
    }
  }
  target.check_ends_cleanly();
}

}  // namespace
}  // namespace pgsdk::test
