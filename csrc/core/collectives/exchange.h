// Runs the rounds that every collective is made of: a rank trades bytes with some peers directly.
#pragma once

#include <vector>

#include "core/collectives/plan.h"
#include "core/common/limits.h"
#include "core/transport/link.h"

namespace pgsdk {

// Runs one plan at a time. Not thread-safe.
class Exchange {
 public:
  enum class Step : uint8_t { kBlocked, kMoved, kDone, kMismatch };

  static constexpr size_t kScratchBytes = 2 * kMaxChunk;

  // Nothing stays in `scratch` from one step to the next, so exchanges may share it.
  Exchange(const Links& links, std::byte* scratch) : links_(links), scratch_(scratch) {}

  void start(Plan& plan, Greeting greeting);
  // Moves a chunk or so for each peer. Throws ProtocolError.
  Step step();
  // This rank's balance, plus those that it has heard.
  uint64_t balance() const { return balance_; }
  // Adds the peers whose part has not all arrived.
  void add_awaited(std::vector<int>& peers) const;

 private:
  template <typename Visit>
  void each_peer(const Visit& visit);
  bool shares_core();
  void send(Route& route, Link& link);
  bool send_some(uint32_t kind, Cursor& source, size_t available, Route& route, Link& link);
  void hear(Route& route, Link& link);
  void copy_own();
  void convert(const Codec& codec);
  size_t collect_terms();
  void reduce(const Reducer& reducer);
  bool can_reply_in_place(size_t length);
  void land(Route& route, Link& link);
  bool finished();

  const Links& links_;
  std::byte* scratch_;
  std::vector<const std::byte*> terms_;
  size_t own_term_ = 0;

  Plan* plan_ = nullptr;
  Greeting greeting_;
  uint64_t balance_ = 0;
  size_t unheard_ = 0;
  bool cold_ = false;  // its outputs
  bool mismatch_ = false;
  bool moved_ = false;
  bool fetched_ = false;  // in this step, which a second fetch would make too long
  // A peer gave up while its memory was read. Nothing may go on; its failure is in the messages.
  bool spoiled_ = false;
};

}  // namespace pgsdk
