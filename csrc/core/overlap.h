#pragma once

#include <span>

#include "core/array.h"

namespace pgsdk {

// Whether any byte of `written` is reached twice, or is also part of `read`. The answer is exact:
// views that interleave, such as the columns of a matrix, do not overlap. `ignored` is skipped.
bool overlaps(std::span<const Array> written, std::span<const Array> read = {},
              const Array* ignored = nullptr);

}  // namespace pgsdk
