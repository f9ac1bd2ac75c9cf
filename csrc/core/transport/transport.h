// What a transport must offer: bounded, ordered queues of frames to and from one peer.
#pragma once

#include <poll.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/common/failure.h"
#include "core/memory/array.h"
#include "core/memory/mapping.h"

namespace pgsdk {

// Raise this whenever anything that travels between ranks changes its form or meaning.
inline constexpr int kProtocolVersion = 7;

// A connection has two queues. A collective's frames wait in theirs until the receiver runs that
// collective. Messages are always read at once, so an error is never stuck behind data.
enum class Lane : uint8_t { kCollective, kMessage };
inline constexpr size_t kLaneCount = 2;

// The fixed part of a frame. The meaning of the other fields depends on `kind`.
struct Head {
  uint32_t kind = 0;
  int32_t tag = 0;
  uint64_t first = 0;
  uint64_t second = 0;
};

struct Frame {
  Head head;
  Bytes body;
  // The body is the peer's own memory, so what is read from it counts only if it is not revoked.
  bool exposed = false;
  // If this is not zero there is no body, and that many exposed bytes must be read with `fetch`.
  size_t unfetched = 0;

  size_t size() const { return body.size() + unfetched; }
};

inline ProtocolError oversized_frame(int peer, size_t size, size_t limit) {
  return {peer, "a frame of " + std::to_string(size) + " bytes, where the limit is " +
                    std::to_string(limit)};
}

// Whether a peer last ran on this thread's core. If so, it cannot run while this thread spins.
enum class CoreSharing : uint8_t { kNone, kUnknown, kSameCore };

// The ways to save a copy that a transport has when both ranks share memory.
class SharedMemory {
 public:
  // Where the next frame's body can be packed so that `send` need not copy it, or null. Call it
  // after `can_send`.
  virtual std::byte* send_buffer(Lane lane, size_t body_size) = 0;
  // The body of the frame just peeked, if it can be overwritten with a reply. Otherwise null.
  virtual std::byte* reusable_body(Lane lane) = 0;
  // Pops that frame, and sends its overwritten body back.
  virtual void send_back(Lane lane, const Head& head) = 0;

  // Whether the peer can map `outbox`, and the lane has room for one more frame.
  virtual bool can_refer(Lane lane, const Region& outbox) = 0;
  // Sends a frame whose body lies in `outbox`, and returns its number. The body must not change
  // until the peer `has_read` that frame. Call it only after `can_refer` has said yes.
  virtual uint32_t refer(Lane lane, const Head& head, Bytes body, const Region& outbox) = 0;
  virtual bool has_read(Lane lane, uint32_t number) const = 0;

  // Starts a zero-copy read: sends a frame whose body the peer reads where it lies, in `region` or
  // else anywhere in this process. The lane is not flushed until the peer has read it. Returns
  // false if that cannot be done now.
  virtual bool expose(Lane lane, const Head& head, Bytes body, const Region* region) = 0;
  // How many of the frames that were sent the peer has yet to pop.
  virtual size_t unread(Lane lane) const = 0;
  // Copies unfetched bytes of the frame just peeked. If they are gone, it counts as revoked.
  virtual void fetch(Lane lane, size_t offset, std::span<std::byte> out) = 0;
  // Whether the peer has revoked the frame just peeked. Ask after reading its body.
  virtual bool revoked(Lane lane) const = 0;

  virtual CoreSharing core_sharing() const = 0;

 protected:
  ~SharedMemory() = default;
};

// A peer on this host, which can be given regions to map, and can be woken.
class LocalPeer {
 public:
  // Makes sure that the peer can map `region`. Returns false if that cannot be done now.
  virtual bool share(const Region& region) = 0;
  // One of the peer's regions, or null if it is gone.
  virtual std::shared_ptr<const Mapping> find(uint64_t region) = 0;
  // Lets go of a region that no later frame refers to.
  virtual void forget(uint64_t region) = 0;
  virtual void wake_peer() = 0;

 protected:
  ~LocalPeer() = default;
};

// One end of an open connection. Nothing here blocks, and nothing is thread-safe.
class Transport {
 public:
  Transport(int peer, size_t max_body, size_t max_bulk = 0)
      : peer(peer), max_body(max_body), max_bulk(std::max(max_body, max_bulk)) {}
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual bool can_send(Lane lane, size_t body_size) = 0;
  // Copies the frame. Call it only after `can_send` has said yes.
  virtual void send(Lane lane, const Head& head, Bytes body) = 0;
  // The oldest frame, which stays valid until `pop`. Throws ProtocolError.
  virtual std::optional<Frame> peek(Lane lane) = 0;
  virtual void pop(Lane lane) = 0;
  // Ends a batch of sends and pops. Returns true if it moved bytes that had been held back.
  virtual bool flush() = 0;
  // Whether the peer's end has closed. Frames may still be left to peek.
  virtual bool ended(Lane lane) const = 0;

  // Whether all that was sent would arrive even if this process ended now.
  virtual bool flushed(Lane /*lane*/) const { return true; }
  // Looks for the end of the connection, which may cost a system call.
  virtual void refresh() {}
  // Once a lane has ended: whether it is certain that the peer has died or left.
  virtual bool peer_is_dead() { return true; }
  // Says that nothing more will be sent. Returns true once this end can be destroyed safely.
  virtual bool finish() { return true; }
  // Adds what to poll in order to be woken by a message and, if asked, by a collective's frame.
  virtual void arm(bool /*collective*/, std::vector<pollfd>& /*events*/) {}

  // Lets the oldest frame's body arrive straight in `target`, if it is of this kind and fits.
  virtual void receive_into(Lane /*lane*/, uint32_t /*kind*/, std::span<std::byte> /*target*/) {}
  // Ends all use of the caller's memory, whether it was exposed or given to `receive_into`.
  virtual void revoke() {}
  virtual SharedMemory* shared_memory() { return nullptr; }
  virtual LocalPeer* local_peer() { return nullptr; }

  int peer;  // The rank that errors name. A shrink changes it.
  // The largest body that the link's own buffers hold. It shrinks as the group grows. Both of these
  // are multiples of 64 that are at most kMaxChunk, and the same at both ends.
  const size_t max_body;
  // The largest body that `send` takes. Both ends borrow memory for one that is over `max_body`, so
  // the sender must limit how many links carry those at once.
  const size_t max_bulk;
};

}  // namespace pgsdk
