#include "core/transport/fd_passing.h"

#include <sys/socket.h>

#include <array>
#include <cstring>

namespace pgsdk {
namespace {

// A message of one part, with room for one descriptor if `has_fd`.
struct SocketMessage {
  SocketMessage(const char* bytes, size_t length, bool has_fd)
      : part{const_cast<char*>(bytes), length} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    if (!has_fd) return;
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

ssize_t send_with_fd(int socket, std::string_view bytes, std::optional<int> passed_fd) {
  SocketMessage message(bytes.data(), bytes.size(), passed_fd.has_value());
  if (passed_fd) {
    message.rights().cmsg_len = message.header.msg_controllen;
    message.rights().cmsg_level = SOL_SOCKET;
    message.rights().cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(&message.rights()), &*passed_fd, sizeof(int));
  }
  return sendmsg(socket, &message.header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

ssize_t receive_with_fd(int socket, std::span<char> bytes, std::optional<Descriptor>* passed_fd,
                        bool* lost) {
  SocketMessage message(bytes.data(), bytes.size(), passed_fd != nullptr);
  const ssize_t count = recvmsg(socket, &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (count > 0 && passed_fd != nullptr && message.header.msg_controllen >= CMSG_LEN(sizeof(int)) &&
      message.rights().cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(&message.rights()), sizeof(fd));
    passed_fd->emplace(fd);
  } else if (count > 0 && passed_fd != nullptr && lost != nullptr) {
    *lost |= (message.header.msg_flags & MSG_CTRUNC) != 0;
  }
  return count;
}

}  // namespace pgsdk
