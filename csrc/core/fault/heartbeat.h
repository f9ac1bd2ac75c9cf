#pragma once

#include <algorithm>
#include <vector>

#include "core/common/clock.h"
#include "core/protocol/message_queue.h"

namespace pgsdk {

// Tells a frozen or cut-off peer from a slow one, whose progress thread still answers. Pings go
// out only while this rank has been waiting for a while, so an idle group sends nothing,
// and only over links that are in use.
class Heartbeat {
 public:
  Heartbeat(int size, Duration silence)
      : silence_(silence),
        interval_(std::min<Duration>(silence / 5, std::chrono::seconds(1))),
        unanswered_since_(size, kNever) {}

  void heard(int peer) { unanswered_since_[peer] = kNever; }
  bool silent(int peer) const {
    return unanswered_since_[peer] != kNever && last_round_ - unanswered_since_[peer] >= silence_;
  }
  TimePoint next_round() const { return next_round_; }

  // True if it was time for a round of pings. With `everyone`, they open dormant links too.
  bool tick(TimePoint now, bool waiting, bool everyone, const Links& links,
            MessageQueue& messages) {
    if (!waiting || next_round_ == kNever) next_round_ = waiting ? now + interval_ : kNever;
    if (now < next_round_) return false;
    // A rank that was itself frozen gives the others their full time again.
    const bool overslept = now - next_round_ > silence_ / 2;
    for (int peer = 0; peer < static_cast<int>(links.size()); ++peer) {
      if (!links[peer] || (links[peer]->dormant() && !everyone)) continue;
      const bool answered = unanswered_since_[peer] == kNever;
      if (answered) messages.post(peer, head_of(MessageKind::kPing));
      if (answered || overslept || links[peer]->peer_is_late()) unanswered_since_[peer] = now;
    }
    last_round_ = now;
    next_round_ = now + interval_;
    return true;
  }

 private:
  Duration silence_;
  Duration interval_;
  std::vector<TimePoint> unanswered_since_;
  TimePoint last_round_;
  TimePoint next_round_ = kNever;
};

}  // namespace pgsdk
