#pragma once

#include <memory>

#include "core/common/descriptor.h"
#include "core/transport/transport.h"

namespace pgsdk {

// The `max_body` of a link in a group of `size`.
size_t tcp_max_body(int size);

// Takes one connected stream socket for each lane.
std::unique_ptr<Transport> make_tcp_transport(int peer, int size, Descriptor collective,
                                              Descriptor messages);

}  // namespace pgsdk
