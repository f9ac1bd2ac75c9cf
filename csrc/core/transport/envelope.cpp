#include "core/transport/envelope.h"

#include <sys/socket.h>

#include <array>
#include <cstring>

namespace pgsdk {
namespace {

// A message of one part, with room for one descriptor if it `encloses`.
struct Envelope {
  Envelope(const char* bytes, size_t length, bool encloses)
      : part{const_cast<char*>(bytes), length} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    if (!encloses) return;
    header.msg_control = control.data();
    // Not CMSG_SPACE, whose padding would take a second descriptor.
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  cmsghdr& rights() { return *reinterpret_cast<cmsghdr*>(control.data()); }

  iovec part;
  msghdr header{};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
};

}  // namespace

ssize_t send_envelope(int socket, std::string_view bytes, std::optional<int> enclosure) {
  Envelope envelope(bytes.data(), bytes.size(), enclosure.has_value());
  if (enclosure) {
    envelope.rights().cmsg_len = envelope.header.msg_controllen;
    envelope.rights().cmsg_level = SOL_SOCKET;
    envelope.rights().cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(&envelope.rights()), &*enclosure, sizeof(int));
  }
  return sendmsg(socket, &envelope.header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

ssize_t receive_envelope(int socket, std::span<char> bytes, std::optional<Descriptor>* enclosure,
                         bool* lost) {
  Envelope envelope(bytes.data(), bytes.size(), enclosure != nullptr);
  const ssize_t count = recvmsg(socket, &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (count > 0 && enclosure != nullptr &&
      envelope.header.msg_controllen >= CMSG_LEN(sizeof(int)) &&
      envelope.rights().cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(&envelope.rights()), sizeof(fd));
    enclosure->emplace(fd);
  } else if (count > 0 && enclosure != nullptr && lost != nullptr) {
    *lost |= (envelope.header.msg_flags & MSG_CTRUNC) != 0;
  }
  return count;
}

}  // namespace pgsdk
