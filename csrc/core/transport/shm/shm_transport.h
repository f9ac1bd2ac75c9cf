#pragma once

#include <cstddef>
#include <memory>

#include "core/common/descriptor.h"
#include "core/transport/transport.h"

namespace pgsdk {

// The size of the zeroed memory file that two ranks of a group of `size` share.
size_t shm_segment_bytes(int size);
size_t shm_max_body(int size);

// `socket` is a Unix socket to the peer. Exactly one of the two ends must be the `first`.
std::unique_ptr<Transport> make_shm_transport(int peer, bool first, int size, Descriptor socket,
                                              int memory_fd);

}  // namespace pgsdk
