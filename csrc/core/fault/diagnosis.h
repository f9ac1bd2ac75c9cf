// After a mismatch or a deadline, a rank asks all others about its oldest collective. The error can
// then show each rank's call, or name the rank that is really missing.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/collectives/collective.h"
#include "core/protocol/message.h"

namespace pgsdk {

// A rank's answer about one collective.
struct Report {
  uint64_t issued = 0;        // How many collectives it has issued.
  bool transferring = false;  // Whether it has a send or a recv pending.
  bool called = false;  // Whether it has that collective pending. If so, the rest describes it.
  uint64_t digest = 0;
  Collective::Pair pair;  // The pieces that it exchanges with the rank that asked.
  Collective::Aspects aspects;
  std::string call;

  void describe(const Collective& collective, int asker);
  std::string encode() const;
  static Report decode(int peer, Bytes body);
};

class Diagnosis {
 public:
  // `collective` is the oldest pending, or null. It and `links` must outlive the diagnosis.
  Diagnosis(Membership membership, const Links& links, const Collective* collective, TimePoint now);

  // Says that `operation` ran out of time while it waited for `awaited`. Otherwise the diagnosis is
  // of a mismatch.
  void about_deadline(const Operation& operation, Duration waited, std::vector<int> awaited);
  // A peer that had not made the call reports again when it does.
  void add(int peer, Report report);
  // Stops waiting for a peer that has closed the group, and so cannot answer.
  void excuse(int peer);

  TimePoint due(TimePoint now) const;
  // The error, once every peer has answered or the time for that is over. A mismatch also waits a
  // moment for calls that are yet to be made, because they show which ranks are in the minority.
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
  std::vector<int> mismatched_ranks() const;
  Failure mismatch(const std::vector<int>& ranks) const;
  std::string difference() const;
  std::string sides() const;
  std::optional<Failure> explain_deadline(const Overdue& overdue, TimePoint now) const;

  Membership membership_;
  const Links& links_;
  const Collective* collective_;
  TimePoint due_;
  TimePoint calls_due_;
  std::vector<std::optional<Report>> reports_;
  size_t unanswered_;
  std::optional<Overdue> overdue_;
};

}  // namespace pgsdk
