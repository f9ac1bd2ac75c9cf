#pragma once

#include <span>

#include "core/memory/array.h"

namespace pgsdk {

// Whether any byte of `written` is reached twice, or is also part of `read`. The answer is exact:
// views that interleave, such as the columns of a matrix, do not overlap. `ignored` is skipped.
bool overlaps(std::span<const Array> written, std::span<const Array> read = {},
              const Array* ignored = nullptr);
// The same for two arrays, of which `written` does not overlap itself.
bool share_a_byte(const Array& written, const Array& other);
// From the array's first byte to its last, gaps included.
size_t bytes_spanned(const Array& array);

}  // namespace pgsdk
