// The handshake that begins every connection between ranks, whatever its purpose.
//
//   client: the greeting, a nonce
//   server: a nonce, its proof
//   client: a request, its proof
//   server: an answer
//
// A proof shows that a side knows the group's key. It is the HMAC of the side's role, the server's
// name and everything sent before it. Nobody can overhear a Unix socket, and the kernel tells who
// is at its other end, so there the server's first message is left out.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "core/bootstrap/sockets.h"

namespace pgsdk {

// Tells apart the groups that share a key.
using GroupId = std::array<char, 16>;
constexpr GroupId kRootGroup{};

// A member's rank when its group was made. Connections keep to this number, while a shrink changes
// the ranks that the engine and its errors use, which are plain ints.
enum class InitialRank : uint16_t {};
constexpr int index_of(InitialRank rank) { return static_cast<int>(rank); }

enum class Purpose : uint8_t {
  kStatus,   // Asks for the state of all the server's groups, as `inspect` does.
  kProbe,    // Asks whether the server has one group.
  kLink,     // Opens a link of one group.
  kChannel,  // Opens a channel to the server's Python, for a rendezvous or an elastic job.
  kStacks,   // Asks where the server's program is, as `inspect` does of a rank that is at fault.
};

struct Request {
  Purpose purpose = Purpose::kStatus;
  uint8_t index = 0;     // A TCP link has a connection for each lane of each stream.
  InitialRank rank{};    // The client's.
  uint16_t count = 1;    // How many connections that is.
  uint16_t attempt = 0;  // Equal in the connections of one TCP link.
  GroupId group{};
};
static_assert(sizeof(Request) == 24);

enum class Answer : uint8_t {
  kPresent,        // The server has the group, or grants the request.
  kParked,         // The server has not made the group yet, and keeps the link for it.
  kAbsent,         // The server has not made the group yet.
  kCrossed,        // The server is connecting to the client too, and its connection wins.
  kClosed,         // The server has closed the group.
  kRefused,        // These two ranks have already had their link.
  kNoMemory,       // No usable shared memory came with the request.
  kNoDescriptors,  // The server has no descriptor left for the link.
};

// One end of a handshake. Nothing here blocks.
class Handshake {
 public:
  enum class State : uint8_t {
    kUnderWay,
    kDone,    // The client has its answer, or the server its request.
    kHungUp,  // Another try may succeed.
    kNoListener,
    kFailed,
  };

  // The client's end. If `local`, it uses the Unix socket, and may pass the file `memory`, which
  // must outlive it. Throws SystemError.
  Handshake(const std::string& key, const Contact& server, bool local, const Request& request,
            const Descriptor* memory);
  // The server's end.
  Handshake(const std::string& key, const std::string& own_name, bool local, Descriptor socket);

  State advance();
  State state() const { return state_; }
  // Whether the connection was made, even if nothing has answered on it.
  bool connected() const { return step_ != Step::kGreet; }
  // What to wait for before the next `advance`.
  pollfd awaited() const;
  // The server's last step. Returns false if the client is gone.
  bool reply(Answer answer);

  const Request& request() const { return request_; }
  Answer answer() const { return answer_; }
  const std::string& error() const { return error_; }
  bool local() const { return local_; }
  Descriptor& socket() { return socket_; }
  // The file that the client passed.
  std::optional<Descriptor>& memory() { return received_; }
  // Whether the client passed a file, but this process had no descriptor left for it.
  bool lost_memory() const { return lost_memory_; }

 private:
  enum class Step : uint8_t { kGreet, kHearChallenge, kHearAnswer, kHearGreeting, kHearRequest };

  bool take_step();
  bool send_request(std::string unsent);
  std::string proof(const char* role) const;
  bool proves(const char* role, std::string_view given) const;
  bool send(std::string_view message);
  std::optional<std::string> receive(size_t count);
  bool stop(State state, std::string error);
  bool stop_on(int error);

  std::string key_;
  std::string transcript_;
  bool local_;
  Descriptor socket_;
  Step step_;
  State state_ = State::kUnderWay;
  std::string heard_;
  std::string error_;
  Request request_;
  Answer answer_ = Answer::kAbsent;
  const Descriptor* to_pass_ = nullptr;
  std::optional<Descriptor> received_;
  bool lost_memory_ = false;
};

}  // namespace pgsdk
