#pragma once

#include <array>
#include <memory>
#include <utility>

#include "core/collectives/plan.h"
#include "core/collectives/topology.h"
#include "core/common/limits.h"

namespace pgsdk {

// A stage has rounds on two tracks. The tracks run at the same time, each in order.
enum class Track : uint8_t { kMain, kSide };

// What an algorithm writes its rounds to, and learns the topology from. A large collective is
// planned one stage at a time, so that its plans and its scratch memory stay small.
class Planner {
 public:
  static constexpr size_t kScratchBytes = kMiB;

  Planner(int rank, Topology topology);

  int rank() const { return rank_; }
  const Topology& topology() const { return topology_; }
  bool flat() const { return flat_; }
  const std::vector<int>& everyone() const { return everyone_; }
  // The topology whose hosts have relays. On a single host, its NUMA nodes take their place.
  const Topology& relayed() const { return relayed_; }
  const std::vector<int>& local_ranks() const {
    return relayed_.ranks_by_host()[relayed_.hosts()[rank_]];
  }
  // This rank's levels, as `Topology::levels` gives them.
  std::span<const Level> levels(bool sliced) const { return levels_[sliced ? 1 : 0]; }
  // For each local rank, the ranks that it is the relay of.
  const std::vector<std::vector<int>>& clients();

  // Adds an empty round among `team`. Until `checked` is set, it exchanges fingerprints.
  Plan& add_round(std::span<const int> team);
  // Adds a local copy, which converts if there is a codec.
  void add_conversion(Cursor from, Cursor to, const std::optional<Codec>& codec, bool encodes);
  Cursor scratch(size_t offset, size_t length);
  // Takes the next `length` bytes of the data for this stage, and returns their offset.
  size_t next_segment(size_t length) { return std::exchange(planned, planned + length); }

  // These are for the `Schedule` that runs the rounds.
  void clear_rounds();
  bool has_round(Track on) const { return rounds(on).taken < rounds(on).added; }
  Plan& next_round(Track on) { return rounds(on).plans[rounds(on).taken++]; }

  int root = -1;
  size_t planned = 0;          // How many bytes of the data the stages so far have covered.
  bool checked = false;        // Whether an earlier stage has compared the ranks' calls.
  Track track = Track::kMain;  // Where new rounds go.

 private:
  // Old plans are kept for their memory, so only the first `added` count.
  struct Rounds {
    std::vector<Plan> plans;
    size_t added = 0;
    size_t taken = 0;
  };

  Rounds& rounds(Track on) { return tracks_[static_cast<size_t>(on)]; }
  const Rounds& rounds(Track on) const { return tracks_[static_cast<size_t>(on)]; }

  int rank_;
  Topology topology_;
  Topology relayed_;
  bool flat_;
  std::vector<int> everyone_;
  std::array<std::vector<Level>, 2> levels_;
  std::array<Rounds, 2> tracks_;
  // These are made on first use.
  std::vector<std::vector<int>> clients_;
  std::unique_ptr<std::byte[]> scratch_memory_;
  std::optional<Array> scratch_;
};

}  // namespace pgsdk
