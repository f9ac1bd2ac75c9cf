#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/common/descriptor.h"

namespace pgsdk {

// Sends each source's text, unless it is empty, after its length in four bytes. A length of zero
// ends the report. It blocks, but gives up on a reader that takes over a few seconds.
void send_status_report(const Descriptor& socket,
                        const std::vector<std::function<std::string()>>& sources);

}  // namespace pgsdk
