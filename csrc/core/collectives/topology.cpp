#include "core/collectives/topology.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/transport/host_segment.h"

namespace pgsdk {
namespace {

// Between hosts, a rank has a link to each member of each of its teams: at most 7 for each factor
// of 8 in size.
constexpr size_t kMaxTeam = 8;
// Up to this many ranks of a host share a segment, in which one round beats two.
constexpr size_t kMaxFlatHost = HostSegment::kMaxMembers;
// A host with more ranks than that is cut into teams of up to this many.
constexpr size_t kMaxLocalTeam = 16;

// For two ranks, their link is a shared segment already.
constexpr size_t kMinSegmentTeam = 3;

// Cuts `ranks` into teams of nearly equal size. No team has ranks of two `places`, if those are
// given.
std::vector<std::vector<int>> form_teams(const std::vector<int>& ranks,
                                         const std::vector<int>* places) {
  std::vector<std::vector<int>> teams;
  for (auto first = ranks.begin(); first != ranks.end();) {
    const auto elsewhere = [&](int rank) {
      return places != nullptr && (*places)[rank] != (*places)[*first];
    };
    const auto last = std::find_if(first, ranks.end(), elsewhere);
    const size_t length = last - first;
    size_t most = length <= kMaxFlatHost ? length : kMaxLocalTeam;
    if (places == nullptr) most = kMaxTeam;
    for (auto left = static_cast<ptrdiff_t>((length + most - 1) / most); left > 0; --left) {
      const ptrdiff_t members = (last - first + left - 1) / left;
      teams.emplace_back(first, first + members);
      first += members;
    }
  }
  return teams;
}

}  // namespace

Topology::Topology(int size, const std::vector<int>& hosts, const std::vector<int>& numa_nodes)
    : numa_nodes_(size) {
  std::map<int, int> numbers;
  for (int rank = 0; rank < size; ++rank) {
    const int label = hosts.empty() ? 0 : hosts.at(rank);
    const auto [entry, added] = numbers.emplace(label, numbers.size());
    if (added) ranks_by_host_.emplace_back();
    hosts_.push_back(entry->second);
    local_indexes_.push_back(ranks_by_host_[entry->second].size());
    ranks_by_host_[entry->second].push_back(rank);
  }
  for (const std::vector<int>& host : ranks_by_host_) {
    std::map<int, std::vector<int>> nodes;
    for (const int rank : host) nodes[numa_nodes.empty() ? 0 : numa_nodes.at(rank)].push_back(rank);
    const auto is_even = [&](const auto& node) {
      return node.second.size() > 1 && node.second.size() * nodes.size() == host.size();
    };
    if (!std::ranges::all_of(nodes, is_even)) nodes = {{0, host}};
    for (const auto& [label, ranks] : nodes) {
      for (const int rank : ranks) numa_nodes_[rank] = static_cast<int>(numa_node_count_);
      ++numa_node_count_;
    }
  }
}

Topology Topology::among(const std::vector<int>& ranks) const {
  std::vector<int> hosts;
  std::vector<int> numa_nodes;
  for (const int rank : ranks) {
    hosts.push_back(hosts_.at(rank));
    numa_nodes.push_back(numa_nodes_.at(rank));
  }
  Topology kept(static_cast<int>(ranks.size()), hosts, numa_nodes);
  kept.has_segments = has_segments;
  return kept;
}

size_t Topology::largest_host() const {
  return std::ranges::max_element(ranks_by_host_, {}, &std::vector<int>::size)->size();
}

bool Topology::flat() const {
  return !hierarchical() && hosts_.size() <= (ranks_by_host_.size() == 1 ? kMaxFlatHost : kMaxTeam);
}

int Topology::relay(int host, int rank) const {
  return ranks_by_host_[host][local_indexes_[rank] % ranks_by_host_[host].size()];
}

std::vector<int> Topology::relays(int rank) const {
  std::vector<int> ranks(ranks_by_host_.size());
  for (size_t host = 0; host < ranks.size(); ++host)
    ranks[host] = relay(static_cast<int>(host), rank);
  return ranks;
}

std::vector<Level> Topology::levels(int rank, bool sliced) const {
  std::vector<int> ranks(size());
  std::iota(ranks.begin(), ranks.end(), 0);
  std::ranges::stable_sort(ranks, {},
                           [&](int each) { return (sliced ? numa_nodes_ : hosts_)[each]; });
  const auto any_share = [&](const std::vector<int>& places) {
    const auto together = [&](int a, int b) { return places[a] == places[b]; };
    return std::ranges::adjacent_find(ranks, together) != ranks.end();
  };
  std::vector<Level> levels;
  do {
    const bool by_host = any_share(hosts_);
    const std::vector<int>& places = sliced && any_share(numa_nodes_) ? numa_nodes_ : hosts_;
    const std::vector<std::vector<int>> teams = form_teams(ranks, by_host ? &places : nullptr);
    Level& level = levels.emplace_back();
    level.top = teams.size() == 1;
    level.crosses_hosts = !by_host && ranks.size() > 1;
    level.owners = by_host && !sliced && ranks_by_host_.size() > 1 ? 1 : ranks.size();
    for (const std::vector<int>& team : teams) {
      level.owners = std::min(level.owners, team.size());
      level.largest_team = std::max(level.largest_team, team.size());
      const auto found = std::ranges::find(team, rank);
      if (found == team.end()) continue;
      level.team = team;
      level.self = found - team.begin();
    }
    ranks.clear();
    for (const std::vector<int>& team : teams) {
      if (level.is_owner()) ranks.push_back(team[level.self]);
    }
  } while (!levels.back().top && levels.back().is_owner());
  return levels;
}

std::vector<std::vector<int>> Topology::segment_teams(int rank) const {
  const std::vector<int>& host = ranks_by_host_[hosts_[rank]];
  if (!has_segments || host.size() < kMinSegmentTeam) return {};
  const std::vector<int> team = levels(rank, true).front().team;
  const bool has_team = team != host && team.size() >= kMinSegmentTeam;
  std::vector<std::vector<int>> teams;
  // Beside the buffers of TCP, a rank has memory for only one.
  if (host.size() <= kMaxFlatHost && !(has_team && spans_hosts())) teams.push_back(host);
  if (has_team) teams.push_back(team);
  return teams;
}

std::vector<int> Topology::partners(int rank) const {
  std::vector<int> partners;
  for (const Level& level : levels(rank, false)) {
    for (size_t index = 0; index < level.team.size(); ++index) {
      const bool talks = level.is_owner() || index < level.owners;
      if (talks && index != level.self) partners.push_back(level.team[index]);
    }
  }
  std::ranges::sort(partners);
  return partners;
}

}  // namespace pgsdk
