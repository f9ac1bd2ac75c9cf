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
  for (Handshake& handshake : handshakes_) {
    if (handshake.state() == Handshake::State::kUnderWay) {
      events.push_back(handshake.awaited());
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
    error_ = describe_exception(error);
    return State::kFailed;
  }
}

void Dial::start(const std::string& key, TimePoint now) {
  due_ = wants_link() ? kNever : now + kProbeTime;
  if (local()) {
    const Descriptor& memory = memory_.emplace(make_sealed_file("pgsdk", memory_bytes_));
    handshakes_.emplace_back(key, server_, true, request_, &memory);
    return;
  }
  ++request_.attempt;
  request_.count = wants_link() ? kLaneCount * std::max<size_t>(1, server_.streams.size()) : 1;
  for (size_t index = 0; index < request_.count; ++index) {
    request_.index = static_cast<uint8_t>(index);
    const Contact stream{server_.name, address_for(index), server_.port};
    handshakes_.emplace_back(key, stream, false, request_, nullptr);
  }
}

std::string Dial::address_for(size_t connection) const {
  const bool striped = wants_link() && !local() && !server_.streams.empty();
  return striped ? server_.streams[connection / kLaneCount] : server_.address;
}

Dial::State Dial::follow(TimePoint now) {
  bool answered = true;
  for (Handshake& handshake : handshakes_) {
    const Handshake::State state = handshake.advance();
    answer_ = handshake.answer();
    // If one connection is refused, the others may never be answered, so they are not waited for.
    const bool accepted = answer_ == Answer::kPresent || answer_ == Answer::kParked;
    if (state == Handshake::State::kDone && !accepted) return State::kAnswered;
    answered &= state == Handshake::State::kDone;
    error_ = handshake.error();
    // Only a refusal at its first address proves that a peer has gone.
    if (const std::string address = address_for(&handshake - handshakes_.data());
        address != server_.address &&
        (state == Handshake::State::kNoListener || state == Handshake::State::kFailed)) {
      error_ += ", on its stream to " + address;
      return State::kFailed;
    }
    if (state == Handshake::State::kNoListener) return State::kNoListener;
    if (state == Handshake::State::kFailed) return State::kFailed;
    // The server may have dropped it to make room, or be dying with its listener still open.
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
  handshakes_.clear();
  memory_.reset();
}

LinkDescriptors Dial::take_descriptors() {
  LinkDescriptors descriptors{local(), {}};
  for (Handshake& handshake : handshakes_) descriptors.all.push_back(std::move(handshake.socket()));
  if (memory_) descriptors.all.push_back(std::move(*memory_));
  return descriptors;
}

}  // namespace pgsdk
