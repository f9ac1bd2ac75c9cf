#include "core/bootstrap/sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace pgsdk {
namespace {

constexpr int kMaxPortsTried = 16;

struct SocketAddress {
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }

  sockaddr_storage storage{};
  socklen_t length = sizeof(storage);
};

SocketAddress address_of(const Contact& contact, bool local) {
  SocketAddress address;
  if (local) {
    // The leading zero byte makes the name abstract, so it vanishes with the socket.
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
  const std::string port = std::to_string(contact.port);
  if (getaddrinfo(contact.address.c_str(), port.c_str(), &hints, &found) != 0) {
    throw SystemError(EINVAL, "reading its address");
  }
  address.length = found->ai_addrlen;
  std::memcpy(&address.storage, found->ai_addr, address.length);
  freeaddrinfo(found);
  return address;
}

}  // namespace

Descriptor socket_for(const Contact& contact, bool local) {
  const int internet = contact.address.find(':') == std::string::npos ? AF_INET : AF_INET6;
  const int family = local ? AF_UNIX : internet;
  const int type = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
  const auto no_fork = hold_off_fork();
  Descriptor made(checked(socket(family, type, 0), "making a socket"));
  // The connections that a listener accepts inherit both options.
  const int on = 1;
  const int off = 0;
  if (!local) setsockopt(made.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  if (family == AF_INET6) setsockopt(made.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof(off));
  return made;
}

Descriptor listen_at(const Contact& contact, bool local) {
  Descriptor listener = socket_for(contact, local);
  SocketAddress address = address_of(contact, local);
  checked(bind(listener.get(), address.get(), address.length), "binding a socket");
  checked(listen(listener.get(), SOMAXCONN), "listening");
  return listener;
}

std::vector<Descriptor> listen_at_each(const std::vector<std::string>& addresses) {
  for (int tries = 1;; ++tries) {
    std::vector<Descriptor> listeners;
    try {
      for (const std::string& address : addresses) {
        const int port = listeners.empty() ? 0 : port_of(listeners.front());
        listeners.push_back(listen_at({"", address, port}, false));
      }
      return listeners;
    } catch (const SystemError& error) {
      // A port that is free at the first address may be taken at another.
      if (error.code().value() != EADDRINUSE || tries == kMaxPortsTried) throw;
    }
  }
}

int port_of(const Descriptor& tcp_listener) {
  SocketAddress address;
  checked(getsockname(tcp_listener.get(), address.get(), &address.length), "reading a port");
  // IPv4 and IPv6 keep the port at the same offset.
  return ntohs(reinterpret_cast<const sockaddr_in&>(address.storage).sin_port);
}

int start_connecting(const Descriptor& socket, const Contact& contact, bool local) {
  SocketAddress address = address_of(contact, local);
  const bool failed = connect(socket.get(), address.get(), address.length) < 0;
  return failed && errno != EINPROGRESS ? errno : 0;
}

int check_listener(const Contact& contact, bool local, Duration timeout) try {
  const Descriptor socket = socket_for(contact, local);
  int error = start_connecting(socket, contact, local);
  if (error != 0 || local) return error;
  std::array events{pollfd{socket.get(), POLLOUT, 0}};
  const TimePoint until = Clock::now() + timeout;
  while (events[0].revents == 0 && Clock::now() < until) sleep_on(events, until);
  if (events[0].revents == 0) return ETIMEDOUT;
  socklen_t size = sizeof(error);
  checked(getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size), "connecting");
  return error;
} catch (const SystemError& error) {
  if (is_exhaustion(error.code().value())) throw;
  return error.code().value();  // For example, this host has no IPv6.
}

}  // namespace pgsdk
