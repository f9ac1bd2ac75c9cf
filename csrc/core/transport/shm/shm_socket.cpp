#include "core/transport/shm/shm_socket.h"

#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "core/common/failure.h"
#include "core/memory/sealed_file.h"
#include "core/transport/envelope.h"

namespace pgsdk {
namespace {

// Past this many live regions on one link, bytes are copied instead.
constexpr size_t kMaxRegions = 256;

const RegionHeader& header_of(const Mapping& mapping) {
  return *reinterpret_cast<const RegionHeader*>(mapping.data());
}

}  // namespace

void ShmSocket::ring() {
  send(fd(), "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);  // if full, it rings already
}

bool ShmSocket::drain() {
  if (ended_) return false;
  std::array<char, 64> rings{};
  std::optional<Descriptor> file;
  const ssize_t count = receive_envelope(fd(), rings, &file);
  ended_ = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
  if (file) adopt(*file);
  return count > 0;
}

// A file that cannot be mapped is passed over here, and missed when something is lent from it.
void ShmSocket::adopt(const Descriptor& file) {
  std::erase_if(borrowed_,
                [](const auto& entry) { return header_of(*entry.second).retired.load(); });
  struct stat status{};
  if (borrowed_.size() >= 2 * kMaxRegions || !is_sealed(file) || fstat(file.get(), &status) < 0 ||
      status.st_size < off_t{Region::kHeaderBytes}) {
    return;
  }
  try {
    auto mapping =
        std::make_unique<Mapping>(file.get(), status.st_size, Mapping::Use::kPeersTensors);
    const uint64_t id = header_of(*mapping).id;
    borrowed_.emplace(id, std::move(mapping));
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): see above
  }
}

bool ShmSocket::share(const Region& region) {
  if (shared_.contains(region.id())) return true;
  std::erase_if(shared_, [](const auto& entry) { return entry.second.expired(); });
  if (shared_.size() >= kMaxRegions) return false;
  if (send_envelope(fd(), "!", region.fd()) != 1) return false;
  shared_.emplace(region.id(), region.weak_from_this());
  return true;
}

std::optional<Bytes> ShmSocket::borrow(int peer, uint64_t region, uint64_t offset,
                                       uint64_t length) {
  while (!borrowed_.contains(region)) {
    if (!drain()) return std::nullopt;
    took_ring_ = true;
  }
  const Mapping& mapping = *borrowed_.at(region);
  if (offset > mapping.size() || length > mapping.size() - offset) {
    throw ProtocolError(peer, "a loan that lies outside its memory");
  }
  return Bytes(mapping.data() + offset, length);
}

}  // namespace pgsdk
