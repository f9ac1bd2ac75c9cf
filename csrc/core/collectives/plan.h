// One round of a collective, as one rank sees it: which bytes go to which peer.
#pragma once

#include <optional>
#include <vector>

#include "core/common/limits.h"
#include "core/memory/array.h"
#include "core/reduce/codec.h"
#include "core/reduce/reducer.h"
#include "core/transport/transport.h"

namespace pgsdk {

// What passes between this rank and one peer in a round.
struct Edge {
  int peer = 0;
  Cursor operands;          // Sent for the peer to reduce.
  Cursor data;              // Sent for the peer to keep.
  Cursor destination;       // Where the peer's data goes.
  bool contributes = true;  // Whether the peer sends operands, if this rank reduces.
  // A round that starts with one of these set skips the fingerprint in that direction.
  bool fingerprint_sent = false;
  bool fingerprint_received = false;

  // The rest is the working state of the `Exchange` that runs the round.
  bool fetches = false;    // The peer may have the kernel read the data from this process.
  bool multicast = false;  // The data is the same as other peers', and is staged once for all.
  // These describe the peer's oldest frame of operands.
  size_t operand_bytes = 0;
  size_t operand_bytes_used = 0;
  bool exposed = false;
};

// Slice number `index` of `count` nearly equal ones, which end on cache lines.
inline Cursor slice_of(const Cursor& data, size_t index, size_t count) {
  const size_t length = round_up((data.remaining() + count - 1) / count, kCacheLine);
  return data.slice(index * length, length);
}

struct Plan {
  // One for each rank in the round, this one included, in the order that operands are combined.
  std::vector<Edge> edges;
  size_t self = 0;  // The index of this rank's own edge.
  // Without a reducer, `own` is copied to `result`. With one, it is reduced with the peers'
  // operands, and any data on the edges is that result, which is sent as it is produced.
  Cursor own;
  Cursor result;
  std::optional<Reducer> reducer;
  bool result_overwrites_operands = false;
  // With a codec, the copy converts float32 to the short form if it `encodes`, and else back.
  std::optional<Codec> codec;
  bool encodes = false;
  // Whether this round's fingerprints complete the sum of all ranks' balances, and whether a peer
  // sends this rank that sum instead of a part of it.
  bool knows_total_balance = false;
  bool is_told_balance = false;
  // All of the data, if the round is `allreduce_in_slices`. It may then be run a part at a time.
  Cursor sliced;

  // Each rank reduces one slice of `data` and sends that to the others: a reduce-scatter and an
  // allgather, pipelined.
  void allreduce_in_slices(const Cursor& data) {
    sliced = data;
    own = result = slice_of(data, self, edges.size());
    const size_t length = slice_of(data, 0, edges.size()).remaining();
    Cursor rest = data;
    for (Edge& edge : edges) {
      edge.operands = edge.destination = rest.slice(0, length);
      edge.data = result;
      rest.skip(edge.operands.remaining());
    }
    clear_own_edge();
  }
  // Algorithms treat all edges alike, but nothing passes between a rank and itself.
  void clear_own_edge() { edges[self].operands = edges[self].data = edges[self].destination = {}; }
  void skip_fingerprints() {
    knows_total_balance = false;
    for (Edge& edge : edges) edge.fingerprint_sent = edge.fingerprint_received = true;
  }
};

// What one step of a collective has achieved. Only a `HostExchange` declines a round.
enum class Progress : uint8_t { kBlocked, kMoved, kDone, kMismatch, kDeclined };

// A hash of a call's arguments, which travels in the head of the first frame to each peer. No
// output is written until all ranks' digests are equal and their balances add up to zero.
struct Fingerprint {
  uint64_t digest = 0;  // Covers what every rank must pass alike.
  // Covers the sizes that only two ranks know, as in an alltoall: a hash of each piece that this
  // rank sends, less a hash of each that it expects.
  uint64_t balance = 0;
};

// The kinds of a collective's frames.
inline constexpr uint32_t kOperands = 1;
inline constexpr uint32_t kData = 2;
// The tag of a frame whose `first` and `second` hold a fingerprint.
inline constexpr int32_t kHasFingerprint = 1;

inline Fingerprint fingerprint_in(const Frame& frame, int peer) {
  if (frame.head.tag != kHasFingerprint) {
    throw ProtocolError(peer, "data before an operation's header");
  }
  return {frame.head.first, frame.head.second};
}

}  // namespace pgsdk
