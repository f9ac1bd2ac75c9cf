#pragma once

#include <span>
#include <string>
#include <vector>

namespace pgsdk {

// What a group and its members are called outside the group. A rank's number in a subgroup, or
// after a shrink, does not tell a user which process to look at.
struct Roster {
  struct Member {
    int root_rank;        // Its rank in the group that had the rendezvous.
    int job_rank;         // The rank that the program knows it by, such as torch's global rank.
    std::string process;  // As in "pid 9113 on node1". It is empty if that is not known.
  };

  // The texts must be printable. With no members, errors name only ranks.
  Roster(std::string group, std::vector<Member> members = {});
  Roster(const char* group) : Roster(std::string(group)) {}

  // The lines that end an error, and say which process each of the blamed `ranks` is.
  std::string legend(std::span<const int> ranks) const;
  // The roster after a shrink to these ranks.
  Roster among(std::span<const int> survivors) const;

  std::string group;
  std::vector<Member> members;  // By rank.
};

}  // namespace pgsdk
