#pragma once

#include <algorithm>
#include <vector>

namespace pgsdk {

// A subset of a group's ranks.
class RankSet {
 public:
  RankSet() = default;
  explicit RankSet(int size, bool full = false) : has_(size, full) {}

  bool has(int rank) const { return has_[rank]; }
  void add(int rank) { has_[rank] = true; }
  void remove(int rank) { has_[rank] = false; }
  int count() const { return static_cast<int>(std::count(has_.begin(), has_.end(), true)); }
  bool empty() const { return count() == 0; }
  bool operator==(const RankSet& other) const = default;

  std::vector<int> ranks() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < static_cast<int>(has_.size()); ++rank) {
      if (has(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  RankSet operator|(const RankSet& other) const {
    RankSet both = *this;
    for (const int rank : other.ranks()) both.add(rank);
    return both;
  }

  RankSet operator-(const RankSet& other) const {
    RankSet rest = *this;
    for (const int rank : other.ranks()) rest.remove(rank);
    return rest;
  }

 private:
  std::vector<bool> has_;
};

}  // namespace pgsdk
