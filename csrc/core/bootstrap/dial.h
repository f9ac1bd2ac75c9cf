#pragma once

#include <poll.h>

#include <optional>
#include <string>
#include <vector>

#include "core/bootstrap/handshake.h"
#include "core/common/clock.h"

namespace pgsdk {

// What a link runs over: a Unix socket and a memory file, or a TCP socket for each lane.
struct Wires {
  bool shared;
  Descriptor first;
  Descriptor second;
};

// A request to a peer's connection manager, which is tried until it is answered. Nothing here
// blocks.
class Dial {
 public:
  enum class State : uint8_t { kPending, kAnswered, kNoListener, kFailed };

  // With `memory_bytes`, it tries to share that much memory before it turns to TCP.
  Dial(const Contact& callee, Request request, size_t memory_bytes, TimePoint start)
      : callee_(callee), request_(request), memory_bytes_(memory_bytes), due_(start) {}
  Dial(const Dial&) = delete;
  Dial& operator=(const Dial&) = delete;

  const Contact& callee() const { return callee_; }
  bool wants_link() const { return request_.purpose == Request::Purpose::kLink; }
  bool under_way() const { return !calls_.empty(); }
  // When to advance it, even if none of its sockets is ready.
  TimePoint due() const { return due_; }
  void arm(std::vector<pollfd>& events);

  // Starts a try if none is under way, and moves it on.
  State advance(const std::string& key, TimePoint now);
  // Ends this try. The next comes after a pause, which grows.
  void postpone(TimePoint now);

  Answer answer() const { return answer_; }
  const std::string& trouble() const { return trouble_; }
  // Once a link is accepted.
  Wires take_wires();

 private:
  bool local() const { return memory_bytes_ > 0; }
  void start(const std::string& key, TimePoint now);
  State follow(TimePoint now);
  void hang_up();

  const Contact& callee_;
  Request request_;
  size_t memory_bytes_;
  TimePoint due_;
  Duration pause_{};
  std::optional<Descriptor> memory_;
  std::vector<Handshake> calls_;
  Answer answer_ = Answer::kAbsent;
  std::string trouble_;
};

}  // namespace pgsdk
