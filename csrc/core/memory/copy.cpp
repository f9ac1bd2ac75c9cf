#include "core/memory/copy.h"

#include <cstring>

#include "core/common/limits.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace pgsdk {

namespace {

// These are set by `python -m pgsdk bench --ops allgather,broadcast --ranks 2,16`.
constexpr size_t kMinColdBytes = 2 * kMiB;
constexpr size_t kSharedCacheBytes = 16 * kMiB;
constexpr size_t kCoresOnACache = 16;

#ifdef __x86_64__
constexpr size_t kReadAhead = 2 * kKiB;
constexpr size_t kWriteAhead = kKiB;

template <bool kAhead>
[[gnu::target("avx2,prfchw")]] void copy_lines(std::byte* to, const std::byte* from,
                                               size_t length) {
  auto* out = reinterpret_cast<__m256i*>(to);
  const auto* in = reinterpret_cast<const __m256i*>(from);
  for (size_t i = 0; i < length / sizeof(__m256i); i += 2) {
    if constexpr (kAhead) {
      __builtin_prefetch(in + i + (kReadAhead / sizeof(__m256i)), 0, 2);
      __builtin_prefetch(out + i + (kWriteAhead / sizeof(__m256i)), 1);
    }
    const __m256i low = _mm256_loadu_si256(in + i);
    const __m256i high = _mm256_loadu_si256(in + i + 1);
    _mm256_storeu_si256(out + i, low);
    _mm256_storeu_si256(out + i + 1, high);
  }
}

// `to` and `length` must be multiples of a cache line.
[[gnu::target("avx2")]] void stream_lines(std::byte* to, const std::byte* from, size_t length) {
  auto* out = reinterpret_cast<__m256i*>(to);
  const auto* in = reinterpret_cast<const __m256i*>(from);
  for (size_t i = 0; i < length / sizeof(__m256i); i += 2) {
    __builtin_prefetch(in + i + (kReadAhead / sizeof(__m256i)), 0, 2);
    _mm256_stream_si256(out + i, _mm256_loadu_si256(in + i));
    _mm256_stream_si256(out + i + 1, _mm256_loadu_si256(in + i + 1));
  }
  _mm_sfence();  // No ordinary release orders these stores.
}
#endif

}  // namespace

Target target_of(size_t bytes, size_t ranks) {
  if (bytes * std::min(ranks, kCoresOnACache) >= kSharedCacheBytes) return Target::kStreamed;
  return bytes >= kMinColdBytes ? Target::kCold : Target::kCached;
}

void copy_chunk(std::byte* to, const std::byte* from, size_t length,
                [[maybe_unused]] Target target) {
  size_t copied = 0;
#ifdef __x86_64__
  // Intel's string move, which memcpy uses, writes lines without fetching them first.
  const bool cold = target != Target::kCached;
  if (length >= 2 * kKiB && (cold || !__builtin_cpu_is("intel")) &&
      __builtin_cpu_supports("avx2")) {
    if (target == Target::kStreamed) {
      const size_t head = -reinterpret_cast<uintptr_t>(to) % kCacheLine;
      std::memcpy(to, from, head);
      copied = head + round_down(length - head, kCacheLine);
      stream_lines(to + head, from + head, copied - head);
    } else {
      copied = round_down(length, kCacheLine);
      cold ? copy_lines<true>(to, from, copied) : copy_lines<false>(to, from, copied);
    }
  }
#endif
  std::memcpy(to + copied, from + copied, length - copied);
}

}  // namespace pgsdk
