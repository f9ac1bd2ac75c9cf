// The algorithm behind every collective: each rank trades bytes with each other rank directly.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/array.h"
#include "core/limits.h"
#include "core/link.h"
#include "core/reducer.h"

namespace pgsdk {

// What passes between this rank and one peer.
struct Route {
  Cursor terms;    // sent for the peer to reduce
  Cursor data;     // sent for the peer to keep
  Cursor landing;  // where the peer's data goes

  size_t term_bytes_used = 0;  // of the peer's oldest frame
  bool greeted = false;
  bool heard = false;
};

struct Plan {
  Arrays inputs;  // the cursors point into these two
  Arrays outputs;
  std::vector<Route> routes;  // by rank
  // `own` is copied to `result`; with a reducer, it is reduced with every peer's terms instead,
  // and the routes' data is this result, sent on as it appears.
  Cursor own;
  Cursor result;
  std::optional<Reducer> reducer;
  bool result_overwrites_terms = false;
};

// Rides on the first frame to each peer. No output is written until the ranks' digests are all
// equal and their balances add up to zero.
struct Greeting {
  uint64_t digest = 0;   // of what every rank must pass alike
  uint64_t balance = 0;  // what this rank sends, less what it expects, hashed by pair of ranks
};

// Runs one plan at a time. Not thread-safe.
class Exchange {
 public:
  enum class Step : uint8_t { kBlocked, kMoved, kDone, kMismatch };

  Exchange(int rank, const Links& links);

  void start(Plan& plan, Greeting greeting);
  // Moves a chunk or so for each peer. Throws ProtocolError.
  Step step();
  // The peers whose part has not all arrived.
  std::vector<int> awaited() const;

 private:
  template <typename Visit>
  void each_peer(const Visit& visit);
  void send(Route& route, Link& link);
  bool send_chunk(uint32_t kind, Cursor& source, size_t available, Route& route, Link& link);
  void hear(int peer, Route& route, Link& link);
  void copy_own();
  void reduce(const Reducer& reducer);
  bool reduce_and_send_back(const Reducer& reducer, std::byte* out, size_t length);
  void land(int peer, Route& route, Link& link);
  bool finished() const;

  int rank_;
  const Links& links_;
  std::unique_ptr<std::byte[]> scratch_;
  std::vector<const std::byte*> terms_;
  std::vector<size_t> term_frame_sizes_;
  std::vector<std::byte*> replies_;

  Plan* plan_ = nullptr;
  Greeting greeting_;
  uint64_t balance_ = 0;
  size_t unheard_ = 0;
  bool mismatch_ = false;
  bool moved_ = false;
};

}  // namespace pgsdk
