#include "core/bootstrap/dial.h"

#include <algorithm>

#include "core/memory/sealed_file.h"
#include "core/transport/link.h"

namespace pgsdk {
namespace {

using namespace std::chrono_literals;

constexpr Duration kShortestPause = 2ms;
constexpr Duration kLongestPause = 250ms;
// A link is waited for as long as it takes. A probe is given up, so that a new one can follow.
constexpr Duration kProbeTime = 1s;

}  // namespace

void Dial::arm(std::vector<pollfd>& events) {
  for (Handshake& call : calls_) {
    if (call.state() == Handshake::State::kUnderWay) {
      events.push_back({call.socket().get(), call.events(), 0});
    }
  }
}

Dial::State Dial::advance(const std::string& key, TimePoint now) {
  try {
    if (!under_way()) start(key, now);
    const State state = follow(now);
    if (!local() || state == State::kPending || state == State::kAnswered) return state;
    // Whether two ranks can share memory is found out by trying.
    hang_up();
    memory_bytes_ = 0;
    start(key, now);
    return follow(now);
  } catch (const std::exception& error) {
    trouble_ = describe_exception(error);
    return State::kFailed;
  }
}

void Dial::start(const std::string& key, TimePoint now) {
  due_ = wants_link() ? kNever : now + kProbeTime;
  if (local()) {
    const Descriptor& memory = memory_.emplace(make_sealed_file("pgsdk", memory_bytes_));
    calls_.emplace_back(key, callee_, true, request_, &memory);
    return;
  }
  ++request_.attempt;
  for (size_t lane = 0; lane < (wants_link() ? kLaneCount : 1); ++lane) {
    request_.lane = static_cast<uint8_t>(lane);
    calls_.emplace_back(key, callee_, false, request_, nullptr);
  }
}

Dial::State Dial::follow(TimePoint now) {
  bool answered = true;
  for (Handshake& call : calls_) {
    const Handshake::State state = call.advance();
    answer_ = call.answer();
    // If one lane is turned away, the other may wait there for it in vain.
    const bool accepted = answer_ == Answer::kPresent || answer_ == Answer::kParked;
    if (state == Handshake::State::kDone && !accepted) return State::kAnswered;
    answered &= state == Handshake::State::kDone;
    trouble_ = call.trouble();
    if (state == Handshake::State::kNoListener) return State::kNoListener;
    if (state == Handshake::State::kFailed) return State::kFailed;
    // Strangers may have crowded it out, or a dying process has not closed its listener yet.
    if (state == Handshake::State::kHungUp) return postpone(now), State::kPending;
  }
  return answered ? State::kAnswered : now < due_ ? State::kPending : State::kFailed;
}

void Dial::postpone(TimePoint now) {
  hang_up();
  pause_ = std::clamp(2 * pause_, kShortestPause, kLongestPause);
  due_ = now + pause_;
}

void Dial::hang_up() {
  calls_.clear();
  memory_.reset();
}

Wires Dial::take_wires() {
  return {local(), std::move(calls_.front().socket()),
          std::move(memory_ ? *memory_ : calls_.back().socket())};
}

}  // namespace pgsdk
