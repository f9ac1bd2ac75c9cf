#pragma once

#include <cstddef>

namespace pgsdk {

// memcpy for chunks that pass between cores. The C library copies these sizes with `rep movsb`,
// which was up to 1.6 times slower in `python -m pgsdk bench --ops allreduce`.
void copy_chunk(std::byte* to, const std::byte* from, size_t length);
// The same, for a target that no cache holds. Asking for its lines ahead is a fifth faster in
// `python -m pgsdk bench --ops allgather,sendrecv`, but slower where they are near already.
void copy_to_cold(std::byte* to, const std::byte* from, size_t length);

}  // namespace pgsdk
