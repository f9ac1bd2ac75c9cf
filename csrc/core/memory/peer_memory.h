#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace pgsdk {

// What one side of a link shows the other, in their shared memory.
struct Landmark {
  uint64_t value;    // random
  uint64_t address;  // of `value`, as this side sees it
  std::atomic<bool> can_read_peer;
};

// Reads a peer's ordinary memory, where the kernel permits that as things stand. Each read takes
// the peer's landmark along, so a stranger that has got its process id cannot pass for it.
class PeerMemory {
 public:
  // `socket` is a Unix socket to the peer.
  PeerMemory(int socket, Landmark& own, const Landmark& peers);

  // Finds out whether reading works, once. Only after a frame has come from the peer.
  void probe();
  bool peer_can_read() const { return peers_.can_read_peer.load(); }
  // Zero, or an errno: ESRCH if the peer has died or closed the link.
  int read(uint64_t address, std::byte* out, size_t length) const;

 private:
  pid_t process_ = 0;
  Landmark& own_;
  const Landmark& peers_;
  bool probed_ = false;
};

}  // namespace pgsdk
