#pragma once

#include <poll.h>

#include <optional>
#include <string>
#include <vector>

#include "core/bootstrap/handshake.h"
#include "core/common/clock.h"

namespace pgsdk {

// What a link is made from: a Unix socket and a memory file if `shared`, or else a TCP socket for
// each lane of each stream.
struct LinkDescriptors {
  bool shared;
  std::vector<Descriptor> all;
};

// A request for a link or a probe, which is sent to a peer again and again until it is answered.
// Nothing here blocks.
class Dial {
 public:
  enum class State : uint8_t { kPending, kAnswered, kNoListener, kFailed };

  // With `memory_bytes`, it first tries to share that much memory, and falls back to TCP.
  Dial(const Contact& server, Request request, size_t memory_bytes, TimePoint start)
      : server_(server), request_(request), memory_bytes_(memory_bytes), due_(start) {}
  Dial(const Dial&) = delete;
  Dial& operator=(const Dial&) = delete;

  const Contact& server() const { return server_; }
  bool wants_link() const { return request_.purpose == Purpose::kLink; }
  bool under_way() const { return !handshakes_.empty(); }
  // When to advance it, even if none of its sockets is ready.
  TimePoint due() const { return due_; }
  void arm(std::vector<pollfd>& events);

  // Starts a try if none is under way, and moves it on.
  State advance(const std::string& key, TimePoint now);
  // Ends this try. The next comes after a pause, which grows.
  void postpone(TimePoint now);

  Answer answer() const { return answer_; }
  const std::string& error() const { return error_; }
  // Only after the peer has accepted the link.
  LinkDescriptors take_descriptors();

 private:
  bool local() const { return memory_bytes_ > 0; }
  void start(const std::string& key, TimePoint now);
  State follow(TimePoint now);
  void hang_up();
  std::string address_for(size_t connection) const;

  const Contact& server_;
  Request request_;
  size_t memory_bytes_;
  TimePoint due_;
  Duration pause_{};
  std::optional<Descriptor> memory_;
  std::vector<Handshake> handshakes_;
  Answer answer_ = Answer::kAbsent;
  std::string error_;
};

}  // namespace pgsdk
