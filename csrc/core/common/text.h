// Formatting for error messages.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "core/common/clock.h"

namespace pgsdk {

// "rank 3", or "ranks 0-2, 5". The ranks must be sorted.
std::string name_ranks(std::span<const int> ranks);
std::string name_rank(int rank);
// "[2, 3]"
std::string format_shape(std::span<const int64_t> shape);
// "1.5 s"
std::string format_seconds(Duration duration);
// "within 1.5 s (its timeout)". torch's callers look for that last word.
std::string within_timeout(Duration timeout);
// Text from a peer, with whatever a terminal would act on replaced. Newlines stay.
std::string printable(std::string_view text);

}  // namespace pgsdk
