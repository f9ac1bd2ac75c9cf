// The sockets of the bootstrap. None of them blocks, and a forked child loses them all.
#pragma once

#include <string>
#include <vector>

#include "core/common/descriptor.h"

namespace pgsdk {

// Where a rank's connection manager listens.
struct Contact {
  std::string name;     // Random. It names the Unix socket, and is part of each proof.
  std::string address;  // A numeric IP address.
  int port = 0;
  int host = 0;  // Equal for ranks that should share memory.
  int numa_node = 0;
  // An address for each stream of a TCP link, at the same port. If there is none, a link has one
  // stream, to `address`.
  std::vector<std::string> streams{};
};

// In each of these, `local` chooses the contact's Unix socket instead of its TCP port. They throw
// SystemError if they cannot make a socket.

Descriptor listen_at(const Contact& contact, bool local);
// A listener for each of the addresses, all at one port that the kernel picks.
std::vector<Descriptor> listen_at_each(const std::vector<std::string>& addresses);
int port_of(const Descriptor& tcp_listener);

Descriptor socket_for(const Contact& contact, bool local);
// Returns errno, or zero if the connection is made or under way.
int start_connecting(const Descriptor& socket, const Contact& contact, bool local);
// Connects and hangs up, to learn whether anything listens there. Returns errno or zero.
int check_listener(const Contact& contact, bool local, Duration timeout);

}  // namespace pgsdk
