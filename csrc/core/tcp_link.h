#pragma once

#include <memory>

#include "core/beacon.h"
#include "core/descriptor.h"
#include "core/link.h"

namespace pgsdk {

// Takes one connected stream socket for each lane.
std::unique_ptr<Link> make_tcp_link(int peer, int size, Descriptor collective, Descriptor mail,
                                    Beacon beacon = {});

}  // namespace pgsdk
