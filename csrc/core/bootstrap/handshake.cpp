#include "core/bootstrap/handshake.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "core/common/hmac.h"
#include "core/transport/envelope.h"
#include "core/transport/link.h"

namespace pgsdk {
namespace {

constexpr size_t kNonceBytes = 16;
constexpr size_t kProofBytes = sizeof(Sha256);
constexpr const char* kCaller = "caller";
constexpr const char* kListener = "listener";

std::string greeting() {
  const auto version = static_cast<uint16_t>(kProtocolVersion);
  return std::string("pgsdk\1").append(reinterpret_cast<const char*>(&version), sizeof(version));
}

std::string nonce() {
  std::string bytes(kNonceBytes, '\0');
  checked(static_cast<int>(getrandom(bytes.data(), bytes.size(), 0)), "drawing a nonce");
  return bytes;
}

struct Address {
  sockaddr_storage storage{};
  socklen_t length = 0;
};

Address address_of(const Contact& contact, bool local) {
  Address address;
  if (local) {
    auto& named = reinterpret_cast<sockaddr_un&>(address.storage);
    named.sun_family = AF_UNIX;
    const size_t length =
        ("pgsdk-" + contact.name).copy(&named.sun_path[1], sizeof(named.sun_path) - 1);
    address.length = offsetof(sockaddr_un, sun_path) + 1 + length;
    return address;
  }
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(contact.address.c_str(), std::to_string(contact.port).c_str(), &hints, &found) !=
      0) {
    throw SystemError(EINVAL, "reading its address");
  }
  address.length = found->ai_addrlen;
  std::memcpy(&address.storage, found->ai_addr, address.length);
  freeaddrinfo(found);
  return address;
}

Descriptor socket_for(const Contact& contact, bool local) {
  const int internet = contact.address.find(':') == std::string::npos ? AF_INET : AF_INET6;
  const auto no_fork = hold_off_fork();
  const int type = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
  return Descriptor(checked(socket(local ? AF_UNIX : internet, type, 0), "making a socket"));
}

void send_without_delay(const Descriptor& socket) {
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

bool peer_is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

Handshake::Handshake(const std::string& key, const Contact& callee, bool local,
                     const Request& request, const Descriptor* memory)
    : key_(key),
      transcript_(callee.name),
      local_(local),
      socket_(socket_for(callee, local)),
      step_(Step::kGreet),
      request_(request),
      to_pass_(memory) {
  if (!local) send_without_delay(socket_);
  const Address address = address_of(callee, local);
  const auto* target = reinterpret_cast<const sockaddr*>(&address.storage);
  if (connect(socket_.get(), target, address.length) < 0 && errno != EINPROGRESS) {
    // A Unix socket with a full backlog says EAGAIN, and has nothing to wait on.
    stop_on(errno == EAGAIN ? ECONNRESET : errno);
  } else if (local && !peer_is_same_user(socket_)) {
    stop(State::kFailed, "it belongs to another user");
  }
}

Handshake::Handshake(const std::string& key, const std::string& own_name, bool local,
                     Descriptor socket)
    : key_(key),
      transcript_(own_name),
      local_(local),
      socket_(std::move(socket)),
      step_(Step::kHearGreeting) {
  if (!local) send_without_delay(socket_);
  if (local && !peer_is_same_user(socket_)) stop(State::kFailed, "it belongs to another user");
}

Handshake::State Handshake::advance() {
  while (state_ == State::kUnderWay && take_step()) {
  }
  return state_;
}

int16_t Handshake::events() const { return step_ == Step::kGreet ? POLLOUT : POLLIN; }

bool Handshake::reply(Answer answer) { return send(std::string(1, static_cast<char>(answer))); }

// False if it must wait, or has ended.
bool Handshake::take_step() {
  const char* const stranger = "what answers there is not of this group";
  std::optional<std::string> message;
  switch (step_) {
    case Step::kGreet: {
      const std::string hello = greeting() + nonce();
      if (!local_ && !send(hello)) return false;
      transcript_ += hello;
      step_ = Step::kHearChallenge;
      return local_ && send_request(hello);
    }
    case Step::kHearChallenge:
      message = receive(kNonceBytes + kProofBytes);
      if (!message) return false;
      transcript_ += message->substr(0, kNonceBytes);
      if (!proves(kListener, message->substr(kNonceBytes))) return stop(State::kFailed, stranger);
      return send_request({});
    case Step::kHearAnswer:
      message = receive(sizeof(Answer));
      if (!message) return false;
      answer_ = static_cast<Answer>(message->front());
      return answer_ <= Answer::kNoDescriptors ? stop(State::kDone, {})
                                               : stop(State::kFailed, stranger);
    case Step::kHearGreeting: {
      message = receive(greeting().size() + kNonceBytes);
      if (!message) return false;
      if (!message->starts_with(greeting())) return stop(State::kFailed, stranger);
      transcript_ += *message;
      step_ = Step::kHearRequest;
      if (local_) return true;
      const std::string challenge = nonce();
      transcript_ += challenge;
      if (!send(challenge + proof(kListener))) stop_on(ECONNRESET);
      return false;
    }
    case Step::kHearRequest:
      message = receive(sizeof(Request) + kProofBytes);
      if (!message) return false;
      transcript_ += message->substr(0, sizeof(Request));
      if (!proves(kCaller, message->substr(sizeof(Request)))) return stop(State::kFailed, stranger);
      message->copy(reinterpret_cast<char*>(&request_), sizeof(Request));
      return stop(State::kDone, {});
  }
  return false;
}

bool Handshake::send_request(std::string unsent) {
  const std::string_view request(reinterpret_cast<const char*>(&request_), sizeof(Request));
  transcript_ += request;
  step_ = Step::kHearAnswer;
  if (!send(std::move(unsent).append(request) + proof(kCaller))) stop_on(ECONNRESET);
  return false;
}

std::string Handshake::proof(const char* role) const {
  const Sha256 proof = hmac_sha256(key_, role + transcript_);
  return {proof.begin(), proof.end()};
}

bool Handshake::proves(const char* role, std::string_view given) const {
  return same_proof(hmac_sha256(key_, role + transcript_), given);
}

// A message is so short that a connected socket takes it whole.
bool Handshake::send(std::string_view message) {
  const ssize_t count = send_envelope(
      socket_.get(), message, to_pass_ != nullptr ? std::optional(to_pass_->get()) : std::nullopt);
  if (std::cmp_equal(count, message.size())) return true;
  return count < 0 && errno == EAGAIN ? false : stop_on(count < 0 ? errno : ECONNRESET);
}

// It never reads ahead, so the socket can be handed on.
std::optional<std::string> Handshake::receive(size_t count) {
  std::string part(count - heard_.size(), '\0');
  const bool takes_memory = local_ && step_ == Step::kHearGreeting && !received_;
  const auto no_fork = hold_off_fork();
  const ssize_t length =
      receive_envelope(socket_.get(), part, takes_memory ? &received_ : nullptr, &lost_memory_);
  if (length <= 0) {
    if (length == 0 || errno != EAGAIN) stop_on(length == 0 ? ECONNRESET : errno);
    return std::nullopt;
  }
  heard_.append(part, 0, length);
  if (heard_.size() < count) return std::nullopt;
  return std::exchange(heard_, {});
}

bool Handshake::stop(State state, std::string trouble) {
  if (state_ != State::kUnderWay) return false;
  state_ = state;
  trouble_ = std::move(trouble);
  return false;
}

bool Handshake::stop_on(int error) {
  const State other = error == ECONNREFUSED ? State::kNoListener : State::kFailed;
  const bool passing = error == ECONNRESET || error == EPIPE || error == ETOOMANYREFS;
  return stop(passing ? State::kHungUp : other, describe_errno(error));
}

}  // namespace pgsdk
