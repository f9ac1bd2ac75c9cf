// One round of a collective, as one rank sees it: which bytes go to which peer.
#pragma once

#include <optional>
#include <vector>

#include "core/memory/array.h"
#include "core/reduce/codec.h"
#include "core/reduce/reducer.h"
#include "core/transport/link.h"

namespace pgsdk {

// What passes between this rank and one peer.
struct Route {
  int peer = 0;
  Cursor terms;    // sent for the peer to reduce
  Cursor data;     // sent for the peer to keep
  Cursor landing;  // where the peer's data goes
  bool contributes = true;
  // A plan that starts with these set does without that greeting.
  bool greeted = false;
  bool heard = false;

  bool fetches = false;  // the peer may take the data out of this process
  // Of the peer's oldest frame of terms.
  size_t term_bytes = 0;
  size_t term_bytes_used = 0;
  bool borrowed = false;
  std::byte* reply = nullptr;
};

struct Plan {
  std::vector<Route> routes;  // in the order that terms are combined in, with this rank's place
  size_t self = 0;
  // `own` is copied to `result`; with a reducer, it is reduced with the contributors' terms
  // instead, and the routes' data is this result, sent on as it appears.
  Cursor own;
  Cursor result;
  std::optional<Reducer> reducer;
  bool result_overwrites_terms = false;
  // With a codec, the copy goes from float32 to the short form, or else back.
  std::optional<Codec> codec;
  bool encodes = false;
  // Whether this rank knows the sum of all ranks' balances once it has heard this round's
  // greetings, and whether it is told that sum instead of adding it up.
  bool hears_all = false;
  bool is_told_balance = false;
};

// Rides on the first frame to a peer. No output is written until the ranks' digests are all
// equal and their balances add up to zero.
struct Greeting {
  uint64_t digest = 0;   // of what every rank must pass alike
  uint64_t balance = 0;  // what this rank sends, less what it expects, hashed by pair of ranks
};

// The kinds of a collective's frames.
inline constexpr uint32_t kTerms = 1;
inline constexpr uint32_t kData = 2;
// The tag of one whose `first` and `second` hold a greeting.
inline constexpr int32_t kGreets = 1;

inline Greeting greeting_in(const Frame& frame, int peer) {
  if (frame.head.tag != kGreets) throw ProtocolError(peer, "data before an operation's header");
  return {frame.head.first, frame.head.second};
}

}  // namespace pgsdk
