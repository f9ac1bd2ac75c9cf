#pragma once

#include <cstddef>

namespace pgsdk {

// A memcpy for chunks that pass between cores. On CPUs other than Intel's, the C library's `rep
// movsb` was up to 1.6 times slower in `python -m pgsdk bench --ops allreduce`.
//
// `cold` says that no cache holds the target, whose lines are then prefetched. In a bare loop of
// copies between two processes that was a fifth faster, but it is slower if the lines are cached.
void copy_chunk(std::byte* to, const std::byte* from, size_t length, bool cold = false);

}  // namespace pgsdk
