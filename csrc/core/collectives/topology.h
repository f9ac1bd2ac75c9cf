// Which ranks share a host or a NUMA node, and the teams that follow from that. It is the same on
// every rank.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace pgsdk {

// One level of a reduction tree. The ranks are cut into teams, and each team reduces onto its first
// `owners` members. The owners with the same index in each team make up the next level. The top
// level has only one team.
struct Level {
  std::vector<int> team;
  size_t self = 0;  // This rank's index in the team.
  size_t owners = 0;
  size_t largest_team = 0;
  bool crosses_hosts = false;
  bool top = false;

  bool is_owner() const { return self < owners; }
};

class Topology {
 public:
  // `hosts` has a number for each rank, equal for ranks that share memory. Empty means one host.
  // `numa_nodes` has the number on its host of the NUMA node that each rank is bound to. They count
  // only on a host whose ranks are spread evenly over them, at least two to each.
  Topology(int size, const std::vector<int>& hosts, const std::vector<int>& numa_nodes = {});

  // The topology of some of these ranks, in the given order.
  Topology among(const std::vector<int>& ranks) const;

  // This topology with its NUMA nodes in the place of hosts.
  Topology by_numa_node() const { return {size(), numa_nodes_}; }

  int size() const { return static_cast<int>(hosts_.size()); }
  // The host of each rank. Hosts are numbered from 0, in the order of their first ranks.
  const std::vector<int>& hosts() const { return hosts_; }
  const std::vector<std::vector<int>>& ranks_by_host() const { return ranks_by_host_; }
  // The most ranks that any host has.
  size_t largest_host() const;
  bool spans_hosts() const { return ranks_by_host_.size() > 1; }
  // Whether there are several hosts, and one of them has several ranks.
  bool hierarchical() const { return spans_hosts() && ranks_by_host_.size() < hosts_.size(); }
  bool spans_numa_nodes() const { return numa_node_count_ > ranks_by_host_.size(); }
  // Whether the group is a single team, so that every rank talks to every other directly.
  bool flat() const;

  // The levels that `rank` takes part in. If `sliced`, each owner takes a slice of the data, and
  // NUMA nodes are a level. Otherwise each takes all of it, and a host has one owner, so that the
  // data leaves it once.
  std::vector<Level> levels(int rank, bool sliced) const;
  // The teams with a `HostSegment` that `rank` is in: its host's, and then a smaller one of its
  // level.
  std::vector<std::vector<int>> segment_teams(int rank) const;
  // The ranks that `rank` talks to in a barrier. This is mutual, and connects all ranks.
  std::vector<int> partners(int rank) const;

  // The rank on `host` that forwards data between that host and `rank`. On its own host, a rank is
  // its own relay. Different ranks have different relays, which spreads the load.
  int relay(int host, int rank) const;
  // The relay of `rank` on each host.
  std::vector<int> relays(int rank) const;

  // Whether ranks on one host may share a `HostSegment`. Without one, all data goes over links.
  bool has_segments = true;

 private:
  std::vector<int> hosts_;
  std::vector<std::vector<int>> ranks_by_host_;
  std::vector<size_t> local_indexes_;  // Each rank's index among the ranks of its host.
  std::vector<int> numa_nodes_;        // They are numbered across all hosts, in order of hosts.
  size_t numa_node_count_ = 0;
};

}  // namespace pgsdk
