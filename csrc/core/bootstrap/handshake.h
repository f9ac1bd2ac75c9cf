// How a call to a connection manager begins. pgsdk/_rendezvous/status.py speaks it too.
//
//   caller:   "pgsdk", 1, the protocol's version in two bytes, a nonce
//   listener: a nonce, its proof
//   caller:   a request, its proof
//   listener: an answer
//
// A proof is the HMAC of the side's role, the listener's name and all before it. Nobody can
// overhear a Unix socket, and the kernel names its users, so there the listener's first message is
// left out.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "core/common/descriptor.h"

namespace pgsdk {

// Tells apart the groups that share a key. The root's is all zeros.
using GroupId = std::array<char, 16>;

// A member's rank when its group was made. Connections go by it for good, while a shrink changes
// the ranks, plain ints, that the engine and its errors use.
enum class InitialRank : uint16_t {};
constexpr int index_of(InitialRank rank) { return static_cast<int>(rank); }

// Where a member's connection manager listens.
struct Contact {
  std::string name;     // random; its Unix listener is named after it
  std::string address;  // numeric
  int port = 0;
  int host = 0;  // equal for those who should share memory
};

struct Request {
  enum class Purpose : uint8_t { kStatus, kProbe, kLink };

  Purpose purpose = Purpose::kStatus;
  uint8_t lane = 0;      // of a TCP link
  InitialRank rank{};    // the caller's
  uint32_t attempt = 0;  // pairs the two lanes
  GroupId group{};
};
static_assert(sizeof(Request) == 24);

enum class Answer : uint8_t {
  kPresent,        // the group is there; a link is accepted
  kParked,         // the group is not made yet, and the link is kept for it
  kAbsent,         // the group is not made yet
  kCrossed,        // the listener's own call is under way, and goes first
  kClosed,         // the group has closed
  kRefused,        // these two ranks have had their link
  kNoMemory,       // no usable shared memory came with the request
  kNoDescriptors,  // the listener has none left for the link
};

// One end of a call. Nothing here blocks.
class Handshake {
 public:
  enum class State : uint8_t {
    kUnderWay,
    kDone,    // the caller has its answer, or the listener its request
    kHungUp,  // worth another try
    kNoListener,
    kFailed,
  };

  // The caller's end. If `local`, it uses the Unix listener, and may pass `memory`, which it
  // borrows. Throws std::system_error.
  Handshake(const std::string& key, const Contact& callee, bool local, const Request& request,
            const Descriptor* memory);
  // The listener's end.
  Handshake(const std::string& key, const std::string& own_name, bool local, Descriptor socket);

  State advance();
  State state() const { return state_; }
  // What `poll` should wait for.
  int16_t events() const;
  // The listener's last step. False if the caller is gone.
  bool reply(Answer answer);

  const Request& request() const { return request_; }
  Answer answer() const { return answer_; }
  const std::string& trouble() const { return trouble_; }
  bool local() const { return local_; }
  Descriptor& socket() { return socket_; }
  // What the listener was passed.
  std::optional<Descriptor>& memory() { return received_; }
  // Whether it was passed some, but had no descriptor left to take it.
  bool lost_memory() const { return lost_memory_; }

 private:
  enum class Step : uint8_t { kGreet, kHearChallenge, kHearAnswer, kHearGreeting, kHearRequest };

  bool take_step();
  bool send_request(std::string unsent);
  std::string proof(const char* role) const;
  bool proves(const char* role, std::string_view given) const;
  bool send(std::string_view message);
  std::optional<std::string> receive(size_t count);
  bool stop(State state, std::string trouble);
  bool stop_on(int error);

  std::string key_;
  std::string transcript_;
  bool local_;
  Descriptor socket_;
  Step step_;
  State state_ = State::kUnderWay;
  std::string heard_;
  std::string trouble_;
  Request request_;
  Answer answer_ = Answer::kAbsent;
  const Descriptor* to_pass_ = nullptr;
  std::optional<Descriptor> received_;
  bool lost_memory_ = false;
};

}  // namespace pgsdk
