// Moves a tensor's bytes into and out of a link, one chunk at a time: by a copy through the
// transport's buffers, or by a zero-copy read of the sender's memory.
#pragma once

#include <algorithm>

#include "core/common/limits.h"
#include "core/memory/copy.h"
#include "core/transport/link.h"

namespace pgsdk {

// These are set by `python -m pgsdk bench --ops allgather,sendrecv`, on both kinds of tensors.
// Below this size, a copy costs less than waiting for the peer to finish a zero-copy read.
inline constexpr size_t kMinExposedBytes = 16 * kKiB;
// From this size on, one copy by the kernel beats two of ours, if both ranks have as much to do.
inline constexpr size_t kMinFetchedBytes = 64 * kKiB;
// Past this size, a collective's pieces gain nothing from that.
inline constexpr size_t kMaxFetchedPiece = 2 * kMiB;
// Outputs of this size have left the cache by the time that they are written.
inline constexpr size_t kMinColdBytes = 2 * kMiB;

// Which memory a sender may expose. A peer maps a region, and needs the kernel to read the rest.
enum class Exposure : uint8_t { kNever, kFromRegions, kFromAnywhere };
enum class Sent : uint8_t { kNothing, kCopy, kExposed };

// Sends one frame with up to `available` of the next bytes. `scratch` must hold kMaxChunk bytes.
inline Sent send_chunk(Link& link, Lane lane, const Head& head, Cursor& source, size_t available,
                       Exposure exposure, std::byte* scratch) {
  if (!link.open()) return Sent::kNothing;
  SharedMemory* const shared = link.shared_memory();
  if (shared != nullptr && available >= kMinExposedBytes && exposure != Exposure::kNever &&
      (source.region() != nullptr || exposure == Exposure::kFromAnywhere)) {
    size_t length = std::min(available, kMaxFetch);
    if (source.region() != nullptr || source.run() < length) length = std::min(length, kMaxChunk);
    const std::byte* address = source.direct(length);
    if (address != nullptr && shared->expose(lane, head, {address, length}, source.region())) {
      source.skip(length);
      return Sent::kExposed;
    }
  }
  const size_t length = std::min(available, link.max_body());
  if (!link.can_send(lane, length)) return Sent::kNothing;
  const bool packs = shared != nullptr && length > 0 && source.direct(length) == nullptr;
  std::byte* buffer = packs ? shared->send_buffer(lane, length) : nullptr;
  link.send(lane, head, source.read(length, buffer != nullptr ? buffer : scratch));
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

inline void write_chunk(Cursor& target, Bytes bytes, bool cold) {
  std::byte* out = cold ? target.direct(bytes.size()) : nullptr;
  if (out == nullptr) return target.write(bytes);
  copy_chunk(out, bytes.data(), bytes.size(), cold);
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
                       bool cold, std::byte* scratch) {
  if (is_revoked(link, lane, frame)) return false;
  check_chunk(peer, frame.size(), target.remaining());
  if (frame.unfetched > 0) {
    fetch_chunk(*link.shared_memory(), lane, frame.unfetched, target, scratch);
  } else if (!frame.body.empty() && frame.body.data() == target.direct(0)) {
    target.skip(frame.size());  // It arrived there, through `receive_into`.
  } else {
    write_chunk(target, frame.body, cold);
  }
  return !is_revoked(link, lane, frame);
}

}  // namespace pgsdk
