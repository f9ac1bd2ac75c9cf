#include "core/bootstrap/channel.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <utility>

namespace pgsdk {
namespace {

// How long an address may stay silent before the next one is tried beside it, as in RFC 8305.
constexpr Duration kHeadStart = std::chrono::milliseconds(250);
constexpr const char* kChannelClosed = "the connection was closed";

}  // namespace

Channel::Channel(std::string key, std::deque<Contact> candidates, Purpose purpose)
    : key_(std::move(key)), request_{.purpose = purpose}, untried_(std::move(candidates)) {}

void Channel::send(std::string_view message) {
  const auto length = static_cast<uint32_t>(message.size());
  unsent_.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(message);
  write_queued();
}

void Channel::flush(TimePoint until) {
  while (socket_ && !unsent_.empty() && Clock::now() < until) {
    std::array events{pollfd{socket_->get(), POLLOUT, 0}};
    sleep_on(events, until);
    write_queued();
  }
}

std::optional<std::string> Channel::receive(size_t max_bytes) {
  if (!socket_ && !broken()) connect();
  if (broken()) throw ChannelError(errors_.empty() ? kChannelClosed : errors_);
  write_queued();
  uint32_t length = 0;
  if (!read_until(sizeof(length))) return std::nullopt;
  received_.copy(reinterpret_cast<char*>(&length), sizeof(length));
  if (length > max_bytes) {
    throw ChannelError("a message of " + std::to_string(length) + " bytes is over the limit of " +
                       std::to_string(max_bytes));
  }
  if (!read_until(sizeof(length) + length)) return std::nullopt;
  return std::exchange(received_, {}).substr(sizeof(length));
}

TimePoint Channel::arm(std::vector<pollfd>& events) const {
  if (broken()) return {};
  const int16_t wanted = unsent_.empty() ? POLLIN : POLLIN | POLLOUT;
  if (socket_) events.push_back({socket_->get(), wanted, 0});
  for (const Attempt& attempt : attempts_) events.push_back(attempt.handshake.awaited());
  return untried_.empty() ? kNever : next_try_;
}

void Channel::close() {
  untried_.clear();
  attempts_.clear();
  socket_.reset();
}

// In a forked child the descriptors are closed, and their numbers may mean other files.
bool Channel::broken() const {
  return generation_ != fork_generation() || (!socket_ && attempts_.empty() && untried_.empty());
}

void Channel::connect() {
  if (!untried_.empty() && Clock::now() >= next_try_) try_next_candidate();
  for (auto& [address, handshake] : attempts_) {
    handshake.advance();
    if (!handshake.connected()) continue;
    address_ = address;
    untried_.clear();
    break;
  }
  attempts_.remove_if([&](Attempt& attempt) {
    if (!address_.empty() && attempt.address != address_) return true;
    const Handshake::State state = attempt.handshake.state();
    if (state == Handshake::State::kUnderWay) return false;
    if (state == Handshake::State::kDone) {
      socket_.emplace(std::move(attempt.handshake.socket()));
    } else {
      note_failure(attempt.handshake.error());
    }
    return true;
  });
}

void Channel::try_next_candidate() {
  const Contact candidate = std::move(untried_.front());
  untried_.pop_front();
  next_try_ = Clock::now() + kHeadStart;
  try {
    attempts_.push_back({candidate.address, {key_, candidate, false, request_, nullptr}});
  } catch (const SystemError& error) {
    if (is_exhaustion(error.code().value())) throw;
    note_failure(error.what());
  }
}

void Channel::note_failure(const std::string& error) {
  next_try_ = {};
  if (errors_.find(error) == std::string::npos) errors_ += (errors_.empty() ? "" : ", ") + error;
}

// A failure is not reported here, because the other end's last message may still be unread.
void Channel::write_queued() {
  if (!socket_ || unsent_.empty() || broken()) return;
  const ssize_t count = ::send(socket_->get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (count >= 0 || errno != EAGAIN) unsent_.erase(0, count >= 0 ? count : unsent_.size());
}

// It reads no further, so the socket stays readable while another message is waiting.
bool Channel::read_until(size_t bytes) {
  std::array<char, 16384> part;  // NOLINT(*-member-init): recv fills what is used.
  while (socket_ && received_.size() < bytes) {
    const size_t wanted = std::min(part.size(), bytes - received_.size());
    const ssize_t count = recv(socket_->get(), part.data(), wanted, 0);
    if (count < 0 && errno == EAGAIN) break;
    if (count <= 0) throw ChannelError(count == 0 ? kChannelClosed : describe_errno(errno));
    received_.append(part.data(), count);
  }
  return received_.size() >= bytes;
}

}  // namespace pgsdk
