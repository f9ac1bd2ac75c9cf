// Messages over a Unix socket that may carry a descriptor. Nothing here blocks.
#pragma once

#include <sys/types.h>

#include <optional>
#include <span>
#include <string_view>

#include "core/common/descriptor.h"

namespace pgsdk {

// Both return what `sendmsg` and `recvmsg` do. With no enclosure, any socket will do.
ssize_t send_envelope(int socket, std::string_view bytes, std::optional<int> enclosure);
// A descriptor that comes along is dropped if `enclosure` is null, or if the process has no room
// for it, which sets `lost`.
ssize_t receive_envelope(int socket, std::span<char> bytes, std::optional<Descriptor>* enclosure,
                         bool* lost = nullptr);

}  // namespace pgsdk
