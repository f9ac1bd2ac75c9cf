// Chooses a collective's algorithm by its size and the topology, and lays it out as rounds.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "core/collectives/collective.h"
#include "core/collectives/plan.h"
#include "core/collectives/topology.h"
#include "core/common/limits.h"

namespace pgsdk {

// A stage has rounds on two tracks, which run side by side, each in order.
enum class Track : uint8_t { kMain, kSide };

// In a flat group a collective is one round, whose first frames carry the greetings. In any other,
// every collective begins with the rounds of a barrier, which carry the greetings and a small
// allreduce. So ranks that disagree still meet, and later rounds use only the links that they need.
class Planner {
 public:
  Planner(int rank, Topology topology);

  const Topology& topology() const { return topology_; }
  void start(const Collective& collective);
  // Replaces the rounds with those of the next stage. False after the last; there is at least one.
  bool next_stage();
  bool has_round(Track track) const { return rounds(track).given < rounds(track).planned; }
  Plan& next_round(Track track) { return rounds(track).plans[rounds(track).given++]; }

 private:
  using Part = Collective::Part;
  using Levels = std::span<const Level>;
  // Plans are kept for their memory, so only the first `planned` count.
  struct Rounds {
    std::vector<Plan> plans;
    size_t planned = 0;
    size_t given = 0;
  };

  Rounds& rounds(Track track) { return tracks_[static_cast<size_t>(track)]; }
  const Rounds& rounds(Track track) const { return tracks_[static_cast<size_t>(track)]; }
  Plan& add_round(std::span<const int> team);
  // With no codec, a plain copy.
  void add_conversion(Cursor from, Cursor to, const std::optional<Codec>& codec, bool encodes);
  Cursor scratch(size_t offset, size_t length);
  // Takes the part's next `length` bytes for a segment, and says where they start.
  size_t next_offset(size_t length) { return std::exchange(offset_, offset_ + length); }
  void plan_more();
  bool plan_part(const Part& part);

  // One round among `team`.
  void direct_allreduce(std::span<const int> team, const Cursor& all, const Reducer& reducer);
  void direct_broadcast(std::span<const int> team, const Cursor& all, int root);
  Plan& direct_reduce(std::span<const int> team, const Cursor& all, const Cursor& result, int root);
  void direct_pieces(const Part& part);

  // By the levels of the topology.
  bool compresses(const Part& part) const;
  void whole_rounds(const Cursor& all, const Reducer* reducer);
  void whole_allreduce(const Part& part);
  bool sliced_allreduce(const Part& part);
  size_t segment_length(size_t bytes, const DType* wire) const;
  double rise(Levels levels, Cursor all, const Reducer& reducer);
  void fall(Levels levels, const Cursor& all);
  void cross(Levels levels, const Cursor& all, const Reducer& reducer, double divisor,
             const DType* wire);

  // Inside each host, and between hosts.
  std::vector<int> one_from_each_host(int root) const;
  void layered_broadcast(const Part& part);
  bool layered_reduce(const Part& part);
  void find_clients();
  void layered_allgather(const Part& part);
  bool layered_reduce_scatter(const Part& part);
  const std::vector<int>& neighbours() const {
    return topology_.residents()[topology_.hosts()[rank_]];
  }

  int rank_;
  Topology topology_;
  bool flat_;
  std::vector<int> everyone_;
  std::vector<Level> whole_levels_;
  std::vector<Level> sliced_levels_;
  // For each rank of this host, the ranks that it is the relay of. Found on first use.
  std::vector<std::vector<int>> clients_;
  std::unique_ptr<std::byte[]> scratch_memory_;
  std::optional<Array> scratch_;

  const Collective* collective_ = nullptr;
  size_t part_index_ = 0;
  size_t offset_ = 0;  // how much of the part has been planned
  bool checked_ = false;
  std::array<Rounds, 2> tracks_;
  Track laying_ = Track::kMain;  // where new rounds go
};

// Set by `python -m pgsdk bench --ops allreduce`.
inline constexpr size_t kMostBytesSentWhole = 32 * kKiB;

// Whether an allreduce has every member reduce it all. Otherwise each reduces a slice and shares
// it.
inline bool is_reduced_whole(size_t bytes, size_t members) {
  return bytes * (members - 1) <= kMostBytesSentWhole;
}

// The `index`th of `count` nearly equal slices, which end on cache lines.
Cursor slice_of(const Cursor& all, size_t index, size_t count);

// What `reducer` divides by below the top of a reduction by teams. A partial sum of narrow floats
// could overflow where their average does not, so it is scaled down on the way, exactly.
double early_divisor(const Reducer& reducer, size_t widest_team);

// Of a part of a reduction, which always has one.
inline const Reducer& reducer_of(const Collective::Part& part) {
  return *part.reducer;  // NOLINT(*-unchecked-optional-access)
}

inline constexpr size_t kPlannerScratch = kMiB;

}  // namespace pgsdk
