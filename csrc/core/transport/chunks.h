// Moves a tensor's bytes into and out of a link, one chunk at a time: by a copy through the link's
// buffers or the sender's outbox, or by a zero-copy read of the sender's memory.
#pragma once

#include <algorithm>

#include "core/common/limits.h"
#include "core/transport/link.h"
#include "core/transport/workspace.h"

namespace pgsdk {

// These are set by `python -m pgsdk bench --ops allgather,sendrecv`, on both kinds of tensors.
// Below this size, a copy costs less than waiting for the peer to finish a zero-copy read.
inline constexpr size_t kMinExposedBytes = 16 * kKiB;
// From this size on, one copy by the kernel beats two of ours, if both ranks have as much to do.
inline constexpr size_t kMinFetchedBytes = 64 * kKiB;
// On a shared core it takes this much, as the sender must run again to see the copy end.
inline constexpr size_t kMinFetchedOnSharedCore = 256 * kKiB;
// Past this size, a collective's pieces gain nothing from that.
inline constexpr size_t kMaxFetchedPiece = 2 * kMiB;
// A link whose own buffers are this large has no use for the outbox, unless peers share a chunk.
inline constexpr size_t kFullBufferBytes = 64 * kKiB;
// A link takes no more room in the outbox while this many of its frames are unread.
inline constexpr size_t kMaxUnreadChunks = 2;

// Which memory a sender may expose. A peer maps a region, and needs the kernel to read the rest.
enum class Exposure : uint8_t { kNever, kFromRegions, kFromAnywhere };
enum class Sent : uint8_t { kNothing, kCopy, kExposed };

// The share of `budget` that each of `count` chunks may take.
inline size_t chunk_limit(size_t budget, size_t count) {
  return std::min(kMaxChunk, round_down(budget / count, kCacheLine));
}

inline bool expose_chunk(SharedMemory& shared, Lane lane, const Head& head, Cursor& source,
                         size_t available, Exposure exposure) {
  if (available < kMinExposedBytes || exposure == Exposure::kNever) return false;
  if (source.region() == nullptr && exposure != Exposure::kFromAnywhere) return false;
  size_t length = std::min(available, kMaxFetch);
  if (source.region() != nullptr || source.run() < length) length = std::min(length, kMaxChunk);
  const std::byte* address = source.direct(length);
  if (address == nullptr || !shared.expose(lane, head, {address, length}, source.region())) {
    return false;
  }
  source.skip(length);
  return true;
}

// Sends one frame with up to `available` of the next bytes. `busy` is the number of links that
// share the memory for large chunks, this one included.
inline Sent send_chunk(Link& link, Lane lane, const Head& head, Cursor& source, size_t available,
                       Exposure exposure, size_t busy, Workspace& workspace) {
  if (!link.open()) return Sent::kNothing;
  SharedMemory* const shared = link.shared_memory();
  if (shared != nullptr && expose_chunk(*shared, lane, head, source, available, exposure)) {
    return Sent::kExposed;
  }
  size_t length = std::min(available, link.max_body());
  if (length < available && shared == nullptr) {
    const size_t budget = lane == Lane::kCollective ? kBulkBudget : kBulkBudget / 2;
    const size_t limit = std::min(link.transport()->max_bulk, chunk_limit(budget, busy));
    length = std::clamp(limit, length, available);
  } else if (length < available && length < kFullBufferBytes) {
    Outbox& outbox = workspace.outbox(lane);
    const size_t staged =
        std::clamp(chunk_limit(Outbox::kCapacity / kMaxUnreadChunks, busy), length, available);
    const size_t unread = shared->unread(lane);
    if (std::byte* room =
            unread < kMaxUnreadChunks ? outbox.reserve({&shared, 1}, staged) : nullptr) {
      workspace.pack(room, source, staged, Target::kCold);
      outbox.send(*shared, head, staged);
      return Sent::kCopy;
    }
    // A peer that has read everything gets a small chunk, so that it never waits for other peers to
    // free the outbox. That could be a deadlock.
    if (unread > 0) return Sent::kNothing;
  }
  if (!link.can_send(lane, length)) return Sent::kNothing;
  if (std::byte* buffer = shared != nullptr ? shared->send_buffer(lane, length) : nullptr) {
    workspace.pack(buffer, source, length);
    link.send(lane, head, {buffer, length});
  } else {
    link.send(lane, head, source.read(length, workspace.scratch()));
  }
  return Sent::kCopy;
}

inline ProtocolError misfit_chunk(int peer, size_t size, size_t remaining) {
  return {peer, "a chunk of " + std::to_string(size) + " bytes with " + std::to_string(remaining) +
                    " to go"};
}

// Only the last chunk may end inside a cache line, so that none ends inside an element.
inline void check_chunk(int peer, size_t size, size_t remaining) {
  if (size == remaining || (size > 0 && size < remaining && size % kCacheLine == 0)) return;
  throw misfit_chunk(peer, size, remaining);
}

inline void write_chunk(Cursor& target, Bytes bytes, Target kind, Workspace& workspace) {
  std::byte* out = target.direct(bytes.size());
  if (out == nullptr) return target.write(bytes);
  workspace.copy(out, bytes, kind);
  target.skip(bytes.size());
}

inline void fetch_chunk(SharedMemory& shared, Lane lane, size_t length, Cursor& target,
                        std::byte* scratch) {
  for (size_t at = 0; at < length;) {
    const size_t part = std::min(length - at, std::max(target.run(), kMaxChunk));
    target.fill(part, scratch, [&](std::byte* out) { shared.fetch(lane, at, {out, part}); });
    at += part;
  }
}

// Whether `frame`, which was just peeked, is a zero-copy read that its sender has revoked.
inline bool is_revoked(const Link& link, Lane lane, const Frame& frame) {
  return frame.exposed && link.shared_memory()->revoked(lane);
}

// Writes the frame just peeked to `target`. Returns false if the peer has revoked it meanwhile.
// What was written is then worthless, and the peer's failure or death is about to be noticed.
inline bool take_chunk(Link& link, Lane lane, int peer, const Frame& frame, Cursor& target,
                       Target kind, Workspace& workspace) {
  if (is_revoked(link, lane, frame)) return false;
  check_chunk(peer, frame.size(), target.remaining());
  if (frame.unfetched > 0) {
    fetch_chunk(*link.shared_memory(), lane, frame.unfetched, target, workspace.scratch());
  } else if (!frame.body.empty() && frame.body.data() == target.direct(0)) {
    target.skip(frame.size());  // It arrived there, through `receive_into`.
  } else {
    write_chunk(target, frame.body, kind, workspace);
  }
  return !is_revoked(link, lane, frame);
}

}  // namespace pgsdk
