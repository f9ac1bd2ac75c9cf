#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "core/common/clock.h"

namespace pgsdk {

// Adds up how long each peer was waited for, from samples of who is awaited. An operation that
// ends within kFirstSample is never sampled, and so costs next to nothing. Not thread-safe.
class PeerWaits {
 public:
  bool due(TimePoint now) const { return now >= next_sample_; }

  // An operation has begun or ended, and others may be `pending`.
  void mark(TimePoint now, bool pending) {
    charge(now);
    awaited_.clear();
    next_sample_ = pending ? now + kFirstSample : kNever;
  }

  void sample(TimePoint now, std::vector<int> awaited) {
    if (awaited_.empty()) awaited_ = awaited;  // They have been awaited since the mark.
    charge(now);
    // A sample costs time for each peer in it.
    next_sample_ = now + (kSampleInterval * std::clamp<size_t>(awaited.size(), 1, kMaxIntervals));
    awaited_ = std::move(awaited);
  }

  // Follows a shrink, given the ranks that the members had.
  void keep(const std::vector<int>& survivors) {
    std::vector<Duration> kept;
    kept.reserve(survivors.size());
    for (const int rank : survivors) kept.push_back(of(rank));
    waited_ = std::move(kept);
  }

  Duration of(size_t peer) const { return peer < waited_.size() ? waited_[peer] : Duration(); }

 private:
  static constexpr Duration kFirstSample = std::chrono::microseconds(20);
  static constexpr Duration kSampleInterval = std::chrono::microseconds(100);
  static constexpr size_t kMaxIntervals = 16;

  void charge(TimePoint now) {
    if (now <= charged_until_) return;  // `now` was read before the lock was taken.
    for (const size_t peer : awaited_) {
      if (peer >= waited_.size()) waited_.resize(peer + 1);
      waited_[peer] += now - charged_until_;
    }
    charged_until_ = now;
  }

  std::vector<int> awaited_;
  std::vector<Duration> waited_;
  TimePoint charged_until_;
  TimePoint next_sample_ = kNever;
};

}  // namespace pgsdk
