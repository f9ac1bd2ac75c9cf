#pragma once

#include <memory>
#include <vector>

#include "core/bootstrap/connection_manager.h"
#include "core/transport/link.h"

namespace pgsdk {

// The group's links, each of which opens when it is first used, or when the peer opens it. Those
// to `partners` must be opening already. They keep `connections` until the last is destroyed.
Links make_lazy_links(const std::shared_ptr<GroupConnections>& connections,
                      const std::vector<int>& partners);

}  // namespace pgsdk
