#pragma once

#include <vector>

#include "core/collectives/plan.h"
#include "core/transport/link.h"
#include "core/transport/workspace.h"

namespace pgsdk {

// Up to this many bytes in all, each peer is sent a copy of its own. Set by `python -m pgsdk bench
// --ops allreduce`.
inline constexpr size_t kMaxBytesSentWhole = 32 * kKiB;

// Whether data that each of `ranks` gets is small enough for that.
inline bool is_sent_whole(size_t bytes, size_t ranks) {
  return bytes * (ranks - 1) <= kMaxBytesSentWhole;
}

// Runs one round of a collective: it sends, receives and reduces what the `Plan` says, a chunk at a
// time, so that all three overlap. Not thread-safe.
class Exchange {
 public:
  Exchange(const Links& links, Workspace& workspace) : links_(links), workspace_(workspace) {}

  void start(Plan& plan, Fingerprint fingerprint);
  // Moves about one chunk for each peer. Throws ProtocolError.
  Progress step();
  // This rank's balance, plus those that it has received.
  uint64_t balance() const { return balance_; }
  // Adds the peers whose part has not all arrived.
  void add_awaited(std::vector<int>& peers) const;

 private:
  template <typename Visit>
  void each_peer(const Visit& visit);
  bool shares_core();
  void choose_multicast();
  Head head_for(uint32_t kind, const Edge& edge) const;
  size_t sendable(const Cursor& data) const;
  void multicast();
  void send_to_all();
  void receive_from_all();
  bool send_some(uint32_t kind, Cursor& source, size_t available, Edge& edge, Link& link);
  void take_fingerprint(Edge& edge, Link& link);
  void copy_or_convert();
  void convert(const Codec& codec);
  size_t collect_operands();
  void reduce(const Reducer& reducer);
  std::byte* room_for_reply(size_t length);
  void receive_data(Edge& edge, Link& link);
  bool finished();

  const Links& links_;
  Workspace& workspace_;
  std::vector<SharedMemory*> readers_;  // Those of a multicast.
  std::vector<const std::byte*> operands_;

  Plan* plan_ = nullptr;
  Fingerprint fingerprint_;
  uint64_t balance_ = 0;
  size_t fingerprints_missing_ = 0;
  size_t busy_ = 1;  // How many links share the memory for large chunks.
  bool windowed_ = false;
  const Cursor* multicast_ = nullptr;  // The data of one of the edges that it goes to.
  Target target_ = Target::kCached;
  bool mismatch_ = false;
  bool moved_ = false;
  bool fetched_ = false;  // A step makes only one fetch, so that it stays short.
  // A peer failed while its memory was being read. The round stops until that failure arrives.
  bool revoked_ = false;
};

}  // namespace pgsdk
