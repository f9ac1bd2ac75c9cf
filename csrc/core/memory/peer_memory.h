#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace pgsdk {

// A value in a link's shared memory that proves which process is at the other end.
struct ProcessToken {
  uint64_t value;    // It is random.
  uint64_t address;  // The address of `value` in its own process.
  std::atomic<bool> can_read_peer;
};

// Reads a peer's ordinary memory with process_vm_readv, if the kernel's settings already permit
// that. Each read also reads the peer's token, so a new process with the same id is not mistaken
// for it.
class PeerMemory {
 public:
  // `socket` is a Unix socket to the peer.
  PeerMemory(int socket, ProcessToken& own, const ProcessToken& peers);

  // Finds out, once, whether reading works. Call it only after a frame has come from the peer.
  void probe();
  bool peer_can_read() const { return peers_.can_read_peer.load(); }
  // Returns zero or an errno, which is ESRCH if the peer has died or closed the link.
  int read(uint64_t address, std::byte* out, size_t length) const;

 private:
  pid_t process_ = 0;
  ProcessToken& own_;
  const ProcessToken& peers_;
  bool probed_ = false;
};

}  // namespace pgsdk
