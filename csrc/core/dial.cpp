#include "core/dial.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "core/link.h"

namespace pgsdk {
namespace {

using namespace std::chrono_literals;

constexpr Duration kShortestPause = 2ms;
constexpr Duration kLongestPause = 250ms;
// A link is waited for as long as it takes. A probe is given up, so that a new one can follow.
constexpr Duration kProbeTime = 1s;
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

// A file with no name, so that nothing is left behind and a small /dev/shm does not matter.
Descriptor make_memory(size_t bytes) {
  const char* const what = "making shared memory";
  const auto no_fork = hold_off_fork();
  Descriptor file(checked(memfd_create("pgsdk", MFD_CLOEXEC | MFD_ALLOW_SEALING), what));
  checked(fchmod(file.get(), S_IRUSR | S_IWUSR), what);
  checked(ftruncate(file.get(), static_cast<off_t>(bytes)), what);
  checked(fcntl(file.get(), F_ADD_SEALS, kSeals), what);
  return file;
}

}  // namespace

bool is_sealed(const Descriptor& memory) {
  const int seals = fcntl(memory.get(), F_GET_SEALS);
  return seals >= 0 && (seals & kSeals) == kSeals;
}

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
  } catch (const std::system_error& error) {
    trouble_ = error.what();
    return State::kFailed;
  }
}

void Dial::start(const std::string& key, TimePoint now) {
  due_ = wants_link() ? kNever : now + kProbeTime;
  if (local()) {
    calls_.emplace_back(key, callee_, true, request_, &memory_.emplace(make_memory(memory_bytes_)));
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
