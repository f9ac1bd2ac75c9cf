#pragma once

#include <cstddef>

namespace pgsdk {

// memcpy for chunks that pass between cores. Outside Intel's CPUs, the C library's `rep movsb` was
// up to 1.6 times slower in `python -m pgsdk bench --ops allreduce`.
//
// `cold` says that no cache holds the target. Its lines are then asked for ahead, which was a fifth
// faster in a bare loop of copies between two processes, but is slower where they are near already.
void copy_chunk(std::byte* to, const std::byte* from, size_t length, bool cold = false);

}  // namespace pgsdk
