// The state of one rank of a group, and the JSON that pgsdk/_trace/records.py reads it from.
#pragma once

#include <string>
#include <vector>

#include "core/protocol/operation.h"
#include "core/protocol/record.h"

namespace pgsdk {

inline constexpr int kStatusVersion = 1;

struct Status {
  std::string identity;  // It is the same on a group's ranks, and differs between groups.
  Membership membership{};
  uint64_t issued = 0;  // Collectives of this membership.
  uint64_t pending = 0;
  bool closed = false;
  SharedFailure failure;
  std::vector<int> awaited;
  std::vector<Duration> waited;  // By rank.
  std::vector<Total> totals;
  std::vector<Record> records;
  // As in `Roster`, by rank. They are empty once the group has closed.
  std::vector<int> root_ranks;
  std::vector<int> job_ranks;
};

std::string to_json(const Record& record);
std::string to_json(const std::string& group, const Status& status);

}  // namespace pgsdk
