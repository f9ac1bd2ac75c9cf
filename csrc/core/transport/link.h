// What the algorithms see of a transport.
#pragma once

#include <poll.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "core/common/failure.h"
#include "core/memory/array.h"

namespace pgsdk {

// Raised whenever anything that travels between ranks changes its form or meaning.
inline constexpr int kProtocolVersion = 5;

// Each lane is a bounded, ordered queue of frames. A collective's frames wait in theirs until that
// collective runs. Messages is always taken at once, so nothing can be stuck behind it.
enum class Lane : uint8_t { kCollective, kMessage };
inline constexpr size_t kLaneCount = 2;

// The fixed part of a frame. Each kind gives the other fields their meaning.
struct Head {
  uint32_t kind = 0;
  int32_t tag = 0;
  uint64_t first = 0;
  uint64_t second = 0;
};

struct Frame {
  Head head;
  Bytes body;
  bool borrowed = false;  // the body is the peer's own memory, and counts only if not `recalled`
  size_t unfetched = 0;   // in place of a body: this many borrowed bytes, which take a `fetch`

  size_t size() const { return body.size() + unfetched; }
};

inline ProtocolError oversized_frame(int peer, size_t size, size_t limit) {
  return {peer, "a frame of " + std::to_string(size) + " bytes, where the limit is " +
                    std::to_string(limit)};
}

// Whether a peer last ran on the core that this thread does, and so cannot run while it spins.
enum class Rivalry : uint8_t { kNone, kUnknown, kSameCore };

// The connection to one peer. Nothing here blocks, and nothing is thread-safe.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  // A multiple of 64, the same at both ends, and at most kMaxChunk.
  virtual size_t max_body() const = 0;
  virtual bool can_send(Lane lane, size_t body_size) = 0;
  // Copies the frame. Only after can_send.
  virtual void send(Lane lane, const Head& head, Bytes body) = 0;
  // Where the next frame's body could be packed, so that `send` need not copy it. After can_send.
  virtual std::byte* room_for(Lane /*lane*/, size_t /*body_size*/) { return nullptr; }
  // Lets the oldest frame's body arrive straight in `target`, if it is of this kind and fits. That
  // holds until it is popped, or until `recall`, after which the body counts for nothing.
  virtual void aim(Lane /*lane*/, uint32_t /*kind*/, std::span<std::byte> /*target*/) {}
  // The oldest frame, valid until pop. Throws ProtocolError.
  virtual std::optional<Frame> peek(Lane lane) = 0;
  virtual void pop(Lane lane) = 0;
  // The body of the frame just peeked, if it can be overwritten and sent back as it lies.
  virtual std::byte* reusable_body(Lane /*lane*/) { return nullptr; }
  // Pops that frame, and sends its body. Only after reusable_body.
  virtual void send_back(Lane /*lane*/, const Head& /*head*/) {}
  // Sends a frame whose body the peer reads where it lies: in `region`, or else in this process.
  // The lane is not flushed until it has. False if that cannot be done, or not now.
  virtual bool lend(Lane /*lane*/, const Head& /*head*/, Bytes /*body*/, const Region* /*region*/) {
    return false;
  }
  // On a link that lends: how many of the frames sent the peer has yet to pop.
  virtual size_t unread(Lane /*lane*/) const { return 0; }
  // Copies unfetched bytes of the frame just peeked. If they are gone, it counts as recalled.
  virtual void fetch(Lane /*lane*/, size_t /*offset*/, std::span<std::byte> /*out*/) {}
  // Takes back all that is lent or aimed at, which may then change.
  virtual void recall() {}
  // Whether the peer has taken back the frame just peeked. Ask after reading its body.
  virtual bool recalled(Lane /*lane*/) const { return false; }
  // Ends a batch of sends and pops. True if it moved bytes that were held back.
  virtual bool flush() = 0;
  // Whether all that was sent would arrive even if this process ended now.
  virtual bool flushed(Lane /*lane*/) const { return true; }
  virtual Rivalry rivalry() const { return Rivalry::kUnknown; }

  // Looks for the end of the connection, which may cost a system call.
  virtual void refresh() {}
  // Whether the peer's end is gone. Frames may still be left to peek.
  virtual bool ended(Lane lane) const = 0;
  // Once a lane has ended: whether that is because the peer died or left, for certain.
  virtual bool peer_is_dead() { return true; }
  // Says that nothing more will be sent. True once it is safe to destroy the link.
  virtual bool finish() { return true; }
  // Adds what to sleep on, to be woken by messages and, if asked, by the collective lane.
  virtual void arm(bool /*collective*/, std::vector<pollfd>& /*events*/) {}
  // After a shrink: the rank that its errors name from now on.
  virtual void renumber(int /*peer*/) {}

  // A link may open on demand: by can_send, lend, a peek at the collective lane, or the peer's
  // call. Until then it is dormant.
  virtual bool dormant() const { return false; }
  // Opens it for an operation that cannot do without this peer.
  virtual void need() {}
  // Whether the peer, when last asked, was alive but had not made the group yet. It asks again.
  virtual bool peer_is_late() { return false; }
  // Once a lane has ended with no goodbye. It completes "rank 3 ...".
  virtual std::string fate() const {
    return "died, or its connection broke. Its own log should say which.";
  }
};

// By rank, with null for the rank's own place.
using Links = std::vector<std::unique_ptr<Link>>;

}  // namespace pgsdk
