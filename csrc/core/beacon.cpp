#include "core/beacon.h"

#include <netdb.h>
#include <poll.h>

#include <cerrno>
#include <cstring>

namespace pgsdk {
namespace {

using namespace std::chrono_literals;

constexpr Duration kProbeTime = 500ms;
// A dying process may close its connections a moment before its listener.
constexpr Duration kProbePause = 5ms;

}  // namespace

Beacon::Beacon(const std::string& address, int port) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) return;
  length_ = found->ai_addrlen;
  std::memcpy(&address_, found->ai_addr, length_);
  freeaddrinfo(found);
}

bool Beacon::refuses() {
  if (refused_ || length_ == 0) return refused_;
  const TimePoint now = Clock::now();
  int error = EINPROGRESS;
  if (now >= next_probe_) {
    probe_.reset();
    next_probe_ = now + kProbeTime;
    const int fd = socket(address_.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0) return false;
    probe_.emplace(fd);
    error = connect(fd, reinterpret_cast<const sockaddr*>(&address_), length_) == 0 ? 0 : errno;
  }
  if (!probe_) return false;
  pollfd event{probe_->get(), POLLOUT, 0};
  if (error == EINPROGRESS && poll(&event, 1, 0) == 1) {
    socklen_t size = sizeof(error);
    getsockopt(event.fd, SOL_SOCKET, SO_ERROR, &error, &size);
  }
  if (error == EINPROGRESS) return false;
  probe_.reset();
  next_probe_ = now + kProbePause;
  refused_ = error == ECONNREFUSED;
  return refused_;
}

}  // namespace pgsdk
