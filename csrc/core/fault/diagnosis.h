// After a mismatch or a deadline, a rank asks all others how they stand, so that the error can
// show each side, or name the rank that is really missing.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/collectives/collective.h"
#include "core/protocol/message.h"

namespace pgsdk {

// A rank's answer about one collective.
struct Report {
  uint64_t issued = 0;        // collectives so far
  bool transferring = false;  // it has a send or recv pending
  bool called = false;        // it has that collective pending, and the rest describes it
  uint64_t digest = 0;
  Collective::Pair pair;  // with the rank that asked
  Collective::Aspects aspects;
  std::string call;

  void describe(const Collective& collective, int asker);
  std::string encode() const;
  static Report decode(int peer, Bytes body);
};

class Diagnosis {
 public:
  // `collective` is the oldest pending, or null. It and `links` must outlive the diagnosis.
  Diagnosis(Place place, const Links& links, const Collective* collective, TimePoint now);

  // Makes it a diagnosis into why `operation` ran out of time while waiting for `awaited`.
  void about_deadline(const Operation& operation, Duration waited, std::vector<int> awaited);
  // A peer that had not made the call reports again when it does.
  void add(int peer, Report report);
  // For a peer that has closed the group, and so cannot answer.
  void excuse(int peer);

  TimePoint due(TimePoint now) const;
  // The error, once every peer has answered or the time for that is over. A mismatch also waits a
  // moment for calls that are yet to be made, as they show who the odd rank is.
  std::optional<Failure> conclude(TimePoint now) const;
  // A mismatch that all answers show already, for when the group cannot wait for further calls.
  std::optional<Failure> proven_mismatch() const;

 private:
  struct Overdue {
    std::string what;
    bool collective;
    std::vector<int> awaited;
  };

  template <typename Test>
  std::vector<int> ranks_where(const Test& test) const;
  bool awaits_calls(TimePoint now) const;
  std::vector<int> dissenters() const;
  Failure mismatch(const std::vector<int>& ranks) const;
  std::string difference() const;
  std::string sides() const;
  std::optional<Failure> explain_deadline(const Overdue& overdue, TimePoint now) const;

  Place place_;
  const Links& links_;
  const Collective* collective_;
  TimePoint due_;
  TimePoint calls_due_;
  std::vector<std::optional<Report>> reports_;
  size_t unanswered_;
  std::optional<Overdue> overdue_;
};

}  // namespace pgsdk
