#include "core/memory/peer_memory.h"

#include <sys/socket.h>
#include <sys/uio.h>

#include <array>
#include <cerrno>
#include <utility>

#include "core/memory/region.h"

namespace pgsdk {
namespace {

iovec remote(uint64_t address, size_t length) {
  return {reinterpret_cast<void*>(address), length};  // NOLINT(*-int-to-ptr): never followed here
}

}  // namespace

PeerMemory::PeerMemory(int socket, ProcessToken& own, const ProcessToken& peers)
    : own_(own), peers_(peers) {
  ucred credentials{};
  socklen_t size = sizeof(credentials);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &credentials, &size) == 0)
    process_ = credentials.pid;
  own.value = random_id();
  own.address = reinterpret_cast<uintptr_t>(&own.value);
}

void PeerMemory::probe() {
  if (!std::exchange(probed_, true)) own_.can_read_peer = read(0, nullptr, 0) == 0;
}

int PeerMemory::read(uint64_t address, std::byte* out, size_t length) const {
  uint64_t seen = ~peers_.value;
  const std::array<iovec, 2> to = {{{&seen, sizeof(seen)}, {out, length}}};
  const std::array<iovec, 2> from = {remote(peers_.address, sizeof(seen)), remote(address, length)};
  const ssize_t count =
      process_vm_readv(process_, to.data(), to.size(), from.data(), from.size(), 0);
  if (count < 0 && errno != EFAULT) return errno;
  if (seen != peers_.value) return ESRCH;
  return std::cmp_equal(count, sizeof(seen) + length) ? 0 : EFAULT;
}

}  // namespace pgsdk
