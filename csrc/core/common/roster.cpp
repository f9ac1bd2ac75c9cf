#include "core/common/roster.h"

#include <utility>

#include "core/common/text.h"

namespace pgsdk {
namespace {

constexpr size_t kProcessesShown = 8;

}  // namespace

Roster::Roster(std::string group, std::vector<Member> members)
    : group(std::move(group)), members(std::move(members)) {}

std::string Roster::legend(std::span<const int> ranks) const {
  std::string text;
  size_t count = 0;
  for (const int rank : ranks) {
    if (rank < 0 || std::cmp_greater_equal(rank, members.size())) continue;
    const Member& member = members[rank];
    if (member.job_rank == rank && member.process.empty()) continue;
    if (++count > kProcessesShown) continue;
    text += "\n  " + name_rank(rank);
    if (member.job_rank == rank) {
      text += " is " + member.process + ".";
    } else {
      text += " of this group is " + name_rank(member.job_rank) + " of the job";
      text += member.process.empty() ? "." : " (" + member.process + ").";
    }
  }
  if (count <= kProcessesShown) return text;
  return text + "\n  and " + std::to_string(count - kProcessesShown) + " more.";
}

Roster Roster::among(std::span<const int> survivors) const {
  Roster shrunk(group);
  if (members.empty()) return shrunk;
  for (const int rank : survivors) shrunk.members.push_back(members.at(rank));
  return shrunk;
}

}  // namespace pgsdk
