#include "core/bootstrap/handshake.h"

#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "core/common/hmac.h"
#include "core/transport/fd_passing.h"

namespace pgsdk {
namespace {

constexpr size_t kNonceBytes = 16;
constexpr size_t kProofBytes = sizeof(Sha256);
constexpr const char* kClient = "client";
constexpr const char* kServer = "server";
// It holds the version of the handshake alone. Ranks that differ in kProtocolVersion must get
// through, so that the rendezvous can name both versions.
constexpr std::string_view kGreeting = "pgsdk/2\n";

std::string nonce() {
  std::string bytes(kNonceBytes, '\0');
  checked(static_cast<int>(getrandom(bytes.data(), bytes.size(), 0)), "drawing a nonce");
  return bytes;
}

bool peer_is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

Handshake::Handshake(const std::string& key, const Contact& server, bool local,
                     const Request& request, const Descriptor* memory)
    : key_(key),
      transcript_(server.name),
      local_(local),
      socket_(socket_for(server, local)),
      step_(Step::kGreet),
      request_(request),
      to_pass_(memory) {
  if (const int error = start_connecting(socket_, server, local); error != 0) {
    // A Unix socket with a full backlog says EAGAIN, and offers nothing to wait on.
    stop_on(error == EAGAIN ? ECONNRESET : error);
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
  if (local && !peer_is_same_user(socket_)) stop(State::kFailed, "it belongs to another user");
}

Handshake::State Handshake::advance() {
  while (state_ == State::kUnderWay && take_step()) {
  }
  return state_;
}

pollfd Handshake::awaited() const {
  return {socket_.get(), static_cast<int16_t>(connected() ? POLLIN : POLLOUT), 0};
}

bool Handshake::reply(Answer answer) { return send(std::string(1, static_cast<char>(answer))); }

// Returns false if the handshake must wait, or has ended.
bool Handshake::take_step() {
  const char* const stranger = "what answers there is not of this group";
  std::optional<std::string> message;
  switch (step_) {
    case Step::kGreet: {
      const std::string hello = std::string(kGreeting) + nonce();
      if (!local_ && !send(hello)) return false;
      transcript_ += hello;
      step_ = Step::kHearChallenge;
      return local_ && send_request(hello);
    }
    case Step::kHearChallenge:
      message = receive(kNonceBytes + kProofBytes);
      if (!message) return false;
      transcript_ += message->substr(0, kNonceBytes);
      if (!proves(kServer, message->substr(kNonceBytes))) return stop(State::kFailed, stranger);
      return send_request({});
    case Step::kHearAnswer:
      message = receive(sizeof(Answer));
      if (!message) return false;
      answer_ = static_cast<Answer>(message->front());
      return answer_ <= Answer::kNoDescriptors ? stop(State::kDone, {})
                                               : stop(State::kFailed, stranger);
    case Step::kHearGreeting: {
      message = receive(kGreeting.size() + kNonceBytes);
      if (!message) return false;
      if (!message->starts_with(kGreeting)) return stop(State::kFailed, stranger);
      transcript_ += *message;
      step_ = Step::kHearRequest;
      if (local_) return true;
      const std::string challenge = nonce();
      transcript_ += challenge;
      if (!send(challenge + proof(kServer))) stop_on(ECONNRESET);
      return false;
    }
    case Step::kHearRequest:
      message = receive(sizeof(Request) + kProofBytes);
      if (!message) return false;
      transcript_ += message->substr(0, sizeof(Request));
      if (!proves(kClient, message->substr(sizeof(Request)))) return stop(State::kFailed, stranger);
      message->copy(reinterpret_cast<char*>(&request_), sizeof(Request));
      return stop(State::kDone, {});
  }
  return false;
}

bool Handshake::send_request(std::string unsent) {
  const std::string_view request(reinterpret_cast<const char*>(&request_), sizeof(Request));
  transcript_ += request;
  step_ = Step::kHearAnswer;
  if (!send(std::move(unsent).append(request) + proof(kClient))) stop_on(ECONNRESET);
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
  const ssize_t count = send_with_fd(
      socket_.get(), message, to_pass_ != nullptr ? std::optional(to_pass_->get()) : std::nullopt);
  if (std::cmp_equal(count, message.size())) return true;
  return count < 0 && errno == EAGAIN ? false : stop_on(count < 0 ? errno : ECONNRESET);
}

// It never reads ahead, so a link or a channel can take the socket over.
std::optional<std::string> Handshake::receive(size_t count) {
  std::string part(count - heard_.size(), '\0');
  const bool takes_memory = local_ && step_ == Step::kHearGreeting && !received_;
  const auto no_fork = hold_off_fork();
  const ssize_t length =
      receive_with_fd(socket_.get(), part, takes_memory ? &received_ : nullptr, &lost_memory_);
  if (length <= 0) {
    if (length == 0 || errno != EAGAIN) stop_on(length == 0 ? ECONNRESET : errno);
    return std::nullopt;
  }
  heard_.append(part, 0, length);
  if (heard_.size() < count) return std::nullopt;
  return std::exchange(heard_, {});
}

bool Handshake::stop(State state, std::string error) {
  if (state_ != State::kUnderWay) return false;
  state_ = state;
  error_ = std::move(error);
  return false;
}

bool Handshake::stop_on(int error) {
  const State other = error == ECONNREFUSED ? State::kNoListener : State::kFailed;
  const bool transient = error == ECONNRESET || error == EPIPE || error == ETOOMANYREFS;
  return stop(transient ? State::kHungUp : other, describe_errno(error));
}

}  // namespace pgsdk
