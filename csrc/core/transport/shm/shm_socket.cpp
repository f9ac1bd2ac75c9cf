#include "core/transport/shm/shm_socket.h"

#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "core/memory/sealed_file.h"
#include "core/transport/fd_passing.h"

namespace pgsdk {
namespace {

// Past this many live regions on one link, bytes are copied instead.
constexpr size_t kMaxRegions = 256;

const RegionHeader& header_of(const Mapping& mapping) {
  return *reinterpret_cast<const RegionHeader*>(mapping.data());
}

}  // namespace

void ShmSocket::wake_peer() {
  // If the socket is full, the peer is awake already.
  send(fd(), "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

bool ShmSocket::drain() {
  if (ended_) return false;
  std::array<char, 64> wake_ups{};
  std::optional<Descriptor> file;
  const ssize_t count = receive_with_fd(fd(), wake_ups, &file);
  ended_ = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
  if (file) adopt(*file);
  return count > 0;
}

// A file that cannot be mapped is skipped here. The error comes when a frame refers to it.
void ShmSocket::adopt(const Descriptor& file) {
  std::erase_if(mapped_, [](const auto& entry) { return header_of(*entry.second).retired.load(); });
  struct stat status{};
  if (mapped_.size() >= 2 * kMaxRegions || !is_sealed(file) || fstat(file.get(), &status) < 0 ||
      status.st_size < off_t{Region::kHeaderBytes}) {
    return;
  }
  try {
    auto mapping =
        std::make_shared<Mapping>(file.get(), status.st_size, Mapping::Use::kPeersRegion);
    const uint64_t id = header_of(*mapping).id;
    mapped_.emplace(id, std::move(mapping));
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): see above
  }
}

bool ShmSocket::share(const Region& region) {
  if (shared_.contains(region.id())) return true;
  std::erase_if(shared_, [](const auto& entry) { return entry.second.expired(); });
  if (shared_.size() >= kMaxRegions) return false;
  if (send_with_fd(fd(), "!", region.fd()) != 1) return false;
  shared_.emplace(region.id(), region.weak_from_this());
  return true;
}

std::shared_ptr<const Mapping> ShmSocket::find(uint64_t region) {
  while (!mapped_.contains(region)) {
    if (!drain()) return nullptr;
    took_wake_up_ = true;
  }
  return mapped_.at(region);
}

}  // namespace pgsdk
