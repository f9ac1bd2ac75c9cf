#include "core/shm_socket.h"

#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "core/failure.h"
#include "core/sealed_file.h"

namespace pgsdk {
namespace {

// Past this many live regions on one link, bytes are copied instead.
constexpr size_t kMaxRegions = 256;

// A message of a few bytes and one descriptor.
struct Message {
  explicit Message(size_t length) : vector{bytes.data(), length} {
    header.msg_iov = &vector;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  std::array<char, 64> bytes{};
  iovec vector;
  alignas(cmsghdr) std::array<char, CMSG_LEN(sizeof(int))> control{};
  msghdr header{};
};

const RegionHeader& header_of(const Mapping& mapping) {
  return *reinterpret_cast<const RegionHeader*>(mapping.data());
}

}  // namespace

void ShmSocket::ring() {
  send(fd(), "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);  // if full, it rings already
}

bool ShmSocket::drain() {
  if (ended_) return false;
  Message message(sizeof(Message::bytes));
  const ssize_t count = recvmsg(fd(), &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  ended_ = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
  if (count <= 0) return false;
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int file = -1;
    std::memcpy(&file, CMSG_DATA(rights), sizeof(file));
    adopt(Descriptor(file));
  }
  return true;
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
  Message message(1);
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = message.control.size();
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int file = region.fd();
  std::memcpy(CMSG_DATA(rights), &file, sizeof(file));
  if (sendmsg(fd(), &message.header, MSG_DONTWAIT | MSG_NOSIGNAL) != 1) return false;
  shared_.emplace(region.id(), region.weak_from_this());
  return true;
}

std::optional<Bytes> ShmSocket::borrow(uint64_t region, uint64_t offset, uint64_t length) {
  while (!borrowed_.contains(region)) {
    if (!drain()) return std::nullopt;
    took_ring_ = true;
  }
  const Mapping& mapping = *borrowed_.at(region);
  if (offset > mapping.size() || length > mapping.size() - offset) {
    throw ProtocolError(peer_, "a loan that lies outside its memory");
  }
  return Bytes(mapping.data() + offset, length);
}

}  // namespace pgsdk
