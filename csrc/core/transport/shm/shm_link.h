#pragma once

#include <cstddef>
#include <memory>

#include "core/common/descriptor.h"
#include "core/transport/link.h"

namespace pgsdk {

// The size of the zeroed memory file that two ranks of a group of `size` share.
size_t shm_segment_bytes(int size);
size_t shm_max_body(int size);

// `socket` is a Unix socket to the peer: a byte on it wakes the peer, and its end is a death.
// Just one of the two ends is the `first`.
std::unique_ptr<Link> make_shm_link(int peer, bool first, int size, Descriptor socket,
                                    int memory_fd);

}  // namespace pgsdk
