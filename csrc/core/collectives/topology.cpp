#include "core/collectives/topology.h"

#include <algorithm>
#include <map>

namespace pgsdk {
namespace {

// A rank has a link to each member of each of its teams: at most 7 for each factor of 8 in size.
constexpr size_t kMaxTeam = 8;
// Through shared memory a frame costs so little that one round beats two up to this many ranks.
constexpr size_t kMaxFlatHost = 16;

}  // namespace

Topology::Topology(int size, const std::vector<int>& hosts) {
  std::map<int, int> numbers;
  for (int rank = 0; rank < size; ++rank) {
    const int label = hosts.empty() ? 0 : hosts.at(rank);
    const auto [entry, added] = numbers.emplace(label, numbers.size());
    if (added) ranks_by_host_.emplace_back();
    hosts_.push_back(entry->second);
    local_indexes_.push_back(ranks_by_host_[entry->second].size());
    ranks_by_host_[entry->second].push_back(rank);
  }
}

Topology Topology::among(const std::vector<int>& ranks) const {
  std::vector<int> hosts;
  hosts.reserve(ranks.size());
  for (const int rank : ranks) hosts.push_back(hosts_.at(rank));
  return {static_cast<int>(ranks.size()), hosts};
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

// Cuts `ranks` into teams of nearly equal size. With `by_host`, no team spans two hosts.
std::vector<std::vector<int>> Topology::form_teams(const std::vector<int>& ranks,
                                                   bool by_host) const {
  std::vector<std::vector<int>> teams;
  for (auto first = ranks.begin(); first != ranks.end();) {
    const auto elsewhere = [&](int rank) { return by_host && hosts_[rank] != hosts_[*first]; };
    const auto last = std::find_if(first, ranks.end(), elsewhere);
    const size_t length = last - first;
    for (size_t left = flat() ? 1 : (length + kMaxTeam - 1) / kMaxTeam; left > 0; --left) {
      const auto members = (last - first + static_cast<ptrdiff_t>(left) - 1) / std::ptrdiff_t(left);
      teams.emplace_back(first, first + members);
      first += members;
    }
  }
  return teams;
}

std::vector<Level> Topology::levels(int rank, bool sliced) const {
  std::vector<int> ranks;
  for (const std::vector<int>& host : ranks_by_host_)
    ranks.insert(ranks.end(), host.begin(), host.end());
  std::vector<Level> levels;
  do {
    const auto together = [&](int a, int b) { return hosts_[a] == hosts_[b]; };
    const bool by_host = std::ranges::adjacent_find(ranks, together) != ranks.end();
    const std::vector<std::vector<int>> teams = form_teams(ranks, by_host);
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
