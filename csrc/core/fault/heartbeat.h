#pragma once

#include <vector>

#include "core/common/clock.h"
#include "core/fault/peer_states.h"
#include "core/protocol/message_queue.h"

namespace pgsdk {

// Tells a frozen or cut-off peer from a slow one, whose progress thread still answers. Pings go out
// only while this rank has been waiting for some time, and only over links that are in use. So an
// idle group sends nothing. Not thread-safe.
class Heartbeat {
 public:
  Heartbeat(Duration silence, const Links& links, MessageQueue& messages)
      : silence_(silence),
        interval_(std::min<Duration>(silence / 5, std::chrono::seconds(1))),
        links_(links),
        messages_(messages),
        unanswered_since_(links.size(), kNever) {}

  // Any message is a sign of life.
  void heard(int peer) { unanswered_since_[peer] = kNever; }
  void answer_ping(int peer);
  // Sends a round of pings if it is time, and says whether it did. With `everyone`, the pings also
  // open dormant links.
  bool tick(TimePoint now, bool waiting, bool everyone);
  TimePoint next_round() const { return next_round_; }

  bool silent(int peer) const {
    return unanswered_since_[peer] != kNever && last_round_ - unanswered_since_[peer] >= silence_;
  }
  // The failure that names the silent peers, if there are any. `rank` is this rank.
  std::optional<Failure> blame_silent(int rank, const PeerStates& peers) const;

 private:
  Duration silence_;
  Duration interval_;
  const Links& links_;
  MessageQueue& messages_;
  std::vector<TimePoint> unanswered_since_;
  TimePoint last_round_;
  TimePoint next_round_ = kNever;
};

}  // namespace pgsdk
