#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "core/common/descriptor.h"
#include "core/transport/transport.h"

namespace pgsdk {

inline constexpr size_t kMaxStreams = 8;

size_t tcp_max_body(int size);
size_t tcp_max_bulk(size_t streams);

// `sockets` has one for each lane of the first stream, then of the second, and so on.
std::unique_ptr<Transport> make_tcp_transport(int peer, int size, std::vector<Descriptor> sockets);

}  // namespace pgsdk
