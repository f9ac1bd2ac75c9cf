// Messages over a Unix socket that may carry a descriptor. Nothing here blocks.
#pragma once

#include <sys/types.h>

#include <optional>
#include <span>
#include <string_view>

#include "core/common/descriptor.h"

namespace pgsdk {

// Both return what `sendmsg` and `recvmsg` do. With no descriptor, any kind of socket will do.
ssize_t send_with_fd(int socket, std::string_view bytes, std::optional<int> passed_fd);
// A descriptor that comes along is dropped if `passed_fd` is null, or if the process has no room
// for it, which sets `lost`.
ssize_t receive_with_fd(int socket, std::span<char> bytes, std::optional<Descriptor>* passed_fd,
                        bool* lost = nullptr);

}  // namespace pgsdk
