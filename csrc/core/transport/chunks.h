// How a tensor's bytes enter and leave a link: copied, or lent.
#pragma once

#include <algorithm>

#include "core/common/limits.h"
#include "core/memory/copy.h"
#include "core/transport/link.h"

namespace pgsdk {

// These are set by `python -m pgsdk bench --ops allgather,sendrecv`, on both kinds of tensors.
// Below this, a copy costs less than waiting for a loan to come back.
inline constexpr size_t kLeastLoan = 16 * kKiB;
// From here on, one copy by the kernel beats two of ours, if both ranks have as much to do.
inline constexpr size_t kLeastFetch = 64 * kKiB;
// A collective's pieces gain nothing from it past this.
inline constexpr size_t kLargestFetchedPiece = 2 * kMiB;
// Outputs of this size are not in the cache any more when they are written.
inline constexpr size_t kLeastCold = 2 * kMiB;

enum class Lending : uint8_t { kNever, kFromRegions, kFromAnywhere };
enum class Sent : uint8_t { kNothing, kCopy, kLoan };

// Sends one frame, with up to `available` of the next bytes. `scratch` holds kMaxChunk.
inline Sent send_chunk(Link& link, Lane lane, const Head& head, Cursor& source, size_t available,
                       Lending lending, std::byte* scratch) {
  if (available >= kLeastLoan && lending != Lending::kNever &&
      (source.region() != nullptr || lending == Lending::kFromAnywhere)) {
    size_t length = std::min(available, kMaxFetch);
    if (source.region() != nullptr || source.run() < length) length = std::min(length, kMaxChunk);
    const std::byte* address = source.direct(length);
    if (address != nullptr && link.lend(lane, head, {address, length}, source.region())) {
      source.skip(length);
      return Sent::kLoan;
    }
  }
  const size_t length = std::min(available, link.max_body());
  if (!link.can_send(lane, length)) return Sent::kNothing;
  std::byte* room =
      length > 0 && source.direct(length) == nullptr ? link.room_for(lane, length) : nullptr;
  link.send(lane, head, source.read(length, room != nullptr ? room : scratch));
  return Sent::kCopy;
}

inline ProtocolError misfit_chunk(int peer, size_t size, size_t remaining) {
  return {peer, "a chunk of " + std::to_string(size) + " bytes with " + std::to_string(remaining) +
                    " to go"};
}

// Only the last chunk may end inside a cache line, so none ends inside an element.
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

inline void fetch_chunk(Link& link, Lane lane, size_t length, Cursor& target, std::byte* scratch) {
  for (size_t at = 0; at < length;) {
    const size_t part = std::min(length - at, std::max(target.run(), kMaxChunk));
    target.fill(part, scratch, [&](std::byte* out) { link.fetch(lane, at, {out, part}); });
    at += part;
  }
}

// Writes the frame just peeked to `target`. False if the peer has taken it back meanwhile, in which
// case what was written counts for nothing, and the peer's failure or death is about to show.
inline bool take_chunk(Link& link, Lane lane, int peer, const Frame& frame, Cursor& target,
                       bool cold, std::byte* scratch) {
  if (frame.borrowed && link.recalled(lane)) return false;
  check_chunk(peer, frame.size(), target.remaining());
  if (frame.unfetched > 0) {
    fetch_chunk(link, lane, frame.unfetched, target, scratch);
  } else if (!frame.body.empty() && frame.body.data() == target.direct(0)) {
    target.skip(frame.size());  // it was aimed there
  } else {
    write_chunk(target, frame.body, cold);
  }
  return !frame.borrowed || !link.recalled(lane);
}

}  // namespace pgsdk
