// Which ranks share a host, and the teams that follow from it. It is the same on every rank.
#pragma once

#include <cstddef>
#include <vector>

namespace pgsdk {

// One step of a reduction that goes by teams. Each team reduces onto its first `carriers` members,
// and the members at one index of all teams make up the next level. The top level has one team.
struct Level {
  std::vector<int> team;
  size_t self = 0;  // this rank's index in the team
  size_t carriers = 0;
  size_t widest = 0;  // the largest team of this level
  bool crosses_hosts = false;
  bool top = false;

  bool carries() const { return self < carriers; }
};

class Topology {
 public:
  // `hosts` has a number for each rank, equal for ranks that share memory. Empty means one host.
  Topology(int size, const std::vector<int>& hosts);

  // That of some of these ranks, in the given order.
  Topology among(const std::vector<int>& ranks) const;

  int size() const { return static_cast<int>(hosts_.size()); }
  // By rank. Hosts are numbered from 0, in the order of their first ranks.
  const std::vector<int>& hosts() const { return hosts_; }
  // By host.
  const std::vector<std::vector<int>>& residents() const { return residents_; }
  // Whether there are several hosts, and one of them has several ranks.
  bool layered() const { return residents_.size() > 1 && residents_.size() < hosts_.size(); }
  // Whether the group is one team, so that each rank trades with each other directly.
  bool flat() const;

  // The levels that `rank` takes part in. If `sliced`, each carrier takes a slice of the data.
  // Otherwise each takes all of it, and a host has one carrier, so that it leaves the host once.
  std::vector<Level> levels(int rank, bool sliced) const;
  // The ranks that `rank` trades with in a barrier. They are mutual, and join all ranks up.
  std::vector<int> partners(int rank) const;

  // The rank of `host` that handles what is bound for `rank`, or comes from it.
  int relay(int host, int rank) const;

 private:
  std::vector<std::vector<int>> form_teams(const std::vector<int>& ranks, bool by_host) const;

  std::vector<int> hosts_;
  std::vector<std::vector<int>> residents_;
  std::vector<size_t> seats_;  // by rank, its index among its host's residents
};

}  // namespace pgsdk
