#pragma once

#include <vector>

#include "core/collectives/plan.h"
#include "core/common/limits.h"
#include "core/transport/link.h"

namespace pgsdk {

// What one step of a collective has achieved.
enum class Progress : uint8_t { kBlocked, kMoved, kDone, kMismatch };

// Runs one round of a collective: it sends, receives and reduces what the `Plan` says, a chunk at a
// time, so that all three overlap. Not thread-safe.
class Exchange {
 public:
  static constexpr size_t kScratchBytes = 2 * kMaxChunk;

  // Nothing stays in `scratch` from one step to the next, so exchanges may share it.
  Exchange(const Links& links, std::byte* scratch) : links_(links), scratch_(scratch) {}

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
  void send(Edge& edge, Link& link);
  bool send_some(uint32_t kind, Cursor& source, size_t available, Edge& edge, Link& link);
  void take_fingerprint(Edge& edge, Link& link);
  void copy_own();
  void convert(const Codec& codec);
  size_t collect_operands();
  void reduce(const Reducer& reducer);
  bool can_reply_in_place(size_t length);
  void receive_data(Edge& edge, Link& link);
  bool finished();

  const Links& links_;
  std::byte* scratch_;
  std::vector<const std::byte*> operands_;
  size_t own_operand_ = 0;

  Plan* plan_ = nullptr;
  Fingerprint fingerprint_;
  uint64_t balance_ = 0;
  size_t fingerprints_missing_ = 0;
  bool cold_ = false;  // Whether the outputs are too large to be in the cache.
  bool mismatch_ = false;
  bool moved_ = false;
  bool fetched_ = false;  // A step makes only one fetch, so that it stays short.
  // A peer failed while its memory was being read. The round stops until that failure arrives.
  bool revoked_ = false;
};

}  // namespace pgsdk
