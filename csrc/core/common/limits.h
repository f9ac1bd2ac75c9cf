#pragma once

#include <algorithm>
#include <cstddef>

namespace pgsdk {

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;
inline constexpr size_t kCacheLine = 64;

inline constexpr int kMaxRanks = 1024;
inline constexpr size_t kMaxPendingOperations = size_t{1} << 20;
inline constexpr size_t kMaxDimensions = 64;
inline constexpr size_t kMaxMessageBytes = 256 * kKiB;

// A rank's staging memory for one group is at most 16 MiB: these, its two outboxes, and 1.5 MiB of
// scratch memory. The first two are divided among all peers, and the third among the busy ones.
// Its slots in a host's segment take up to 1.4 MiB more. A group on a single host does without the
// third, and there a rank may have two segments, with up to 3.4 MiB in each.
inline constexpr size_t kLinkBudget = 3200 * kKiB;  // For each link's own rings and buffers.
inline constexpr size_t kEagerBudget = 2 * kMiB;    // For small sends that come before their recv.
inline constexpr size_t kBulkBudget = 2 * kMiB;  // For large TCP frames each way; sends get half.

inline constexpr size_t kMaxChunk = 256 * kKiB;  // The largest body of a frame.

// The most of a peer's ordinary memory that one system call reads. Each call costs microseconds.
inline constexpr size_t kMaxFetch = 2 * kMiB;

constexpr size_t share_per_peer(size_t budget, int size) {
  return budget / static_cast<size_t>(std::max(1, size - 1));
}

constexpr size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }
constexpr size_t round_down(size_t value, size_t unit) { return value / unit * unit; }

}  // namespace pgsdk
