// The work on a rank's own result, which is the same however the peers' bytes have come.
#pragma once

#include <algorithm>
#include <array>

#include "core/collectives/plan.h"
#include "core/transport/chunks.h"

namespace pgsdk {

// Shorter runs of operands are packed, into blocks that stay in the first-level cache. Set by
// `python benchmarks/limits.py`.
inline constexpr size_t kMinUnpackedBytes = kKiB;
inline constexpr size_t kPackedBytes = 8 * kKiB;

// What is known of the memory that the round's outputs lie in.
inline Target target_of(const Plan& plan) {
  size_t written = plan.result.remaining();
  for (const Edge& edge : plan.edges) written += edge.destination.remaining();
  const Target target = target_of(written, plan.edges.size());
  // A reduction has just read what it writes, and only several ranks push that out of the cache.
  const bool just_read = plan.reducer && (target == Target::kCold || plan.edges.size() <= 2);
  return just_read ? Target::kCached : target;
}

// Copies up to `most` bytes, which must not exceed a chunk.
inline void copy_own(Plan& plan, size_t most, Target target, Workspace& workspace) {
  const size_t length = std::min(plan.result.remaining(), most);
  if (length > 0)
    write_chunk(plan.result, plan.own.read(length, workspace.scratch()), target, workspace);
}

inline void combine(const Reducer& reducer, std::byte* out, std::span<const std::byte*> operands,
                    size_t length, ThreadPool& pool) {
  const auto combine_slice = [&](size_t offset, size_t bytes) {
    if (offset == 0) return reducer(out, operands, bytes);
    std::array<const std::byte*, kMaxRanks> sliced;  // NOLINT(*-member-init): filled just below
    for (size_t i = 0; i < operands.size(); ++i) sliced[i] = operands[i] + offset;
    reducer(out + offset, {sliced.data(), operands.size()}, bytes);
  };
  pool.for_each_slice(length, combine_slice, operands.size() - 1);
}

// Makes the next `length` bytes of the result, and copies them to `copy` unless that is null. A
// null among `operands` stands for this rank's own.
inline void reduce_own(Plan& plan, const Reducer& reducer, std::span<const std::byte*> operands,
                       size_t length, std::byte* copy, Workspace& workspace) {
  const std::byte*& own = *std::ranges::find(operands, nullptr);
  std::byte* const scratch = workspace.scratch();
  // Fused tensors are reduced one by one where they lie, unless they are small or strided.
  for (size_t at = 0; at < length;) {
    const size_t run = std::min(plan.own.run(), plan.result.run());
    const size_t piece = std::min(run >= kMinUnpackedBytes ? run : kPackedBytes, length - at);
    own = plan.own.read(piece, scratch).data();
    plan.result.fill(piece, scratch + kMaxChunk, [&](std::byte* out) {
      combine(reducer, out, operands, piece, workspace.pool);
      if (copy != nullptr) workspace.copy(copy + at, {out, piece});
    });
    for (const std::byte*& operand : operands) operand += piece;
    at += piece;
  }
}

}  // namespace pgsdk
