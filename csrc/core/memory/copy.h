#pragma once

#include <cstddef>
#include <cstdint>

namespace pgsdk {

// What is known of the memory that a copy writes.
enum class Target : uint8_t {
  kCached,
  // No cache holds it, so its lines are prefetched. In a bare loop of copies between two processes
  // that was a fifth faster, but it is slower if the lines are cached.
  kCold,
  // It would also leave the cache before it is read. Stores that bypass the cache are up to twice
  // as fast then.
  kStreamed,
};

// The target of an operation that writes `bytes` on each of `ranks`, which may share a cache.
Target target_of(size_t bytes, size_t ranks);

// A memcpy for chunks that pass between cores. On CPUs other than Intel's, the C library's `rep
// movsb` was up to 1.6 times slower in `python -m pgsdk bench --ops allreduce`.
void copy_chunk(std::byte* to, const std::byte* from, size_t length,
                Target target = Target::kCached);

}  // namespace pgsdk
