#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/common/limits.h"
#include "core/memory/region.h"
#include "core/transport/link.h"

namespace pgsdk {

// Memory that a team of ranks on one host all map. Each rank has slots in it, which it writes once
// and any member reads, so a step touches a few pages where links would touch one for each peer.
//
// The team moves in supersteps. In each, a member fills its slots, posts a header, waits for all
// other headers, and then reads. Supersteps alternate between two sets of slots and headers. A
// member that posts has finished reading the superstep before, so a set is free again by the time
// that anyone returns to it. Not thread-safe.
class HostSegment {
 public:
  static constexpr size_t kMaxMembers = 64;
  static constexpr size_t kSlotsAtOnce = 2;  // How many a member may fill in one superstep.

  // What a member has put in a slot. The part for member `i` starts at `i * stride`, and has as
  // many bytes as are left of it, up to `limit`.
  struct Layout {
    uint64_t longest = 0;  // The most bytes that were left of any part.
    uint32_t limit = 0;
    uint32_t stride = 0;
  };
  struct Header {
    uint64_t digest = 0;
    uint64_t balance = 0;
    std::array<Layout, kSlotsAtOnce> slots{};
    bool declines = false;
  };
  enum class State : uint8_t { kClosed, kOpen, kUnavailable };

  // `team` has the members' ranks, and `self` is this rank's index in it. A slot has at most
  // `slot_bytes`, which must be the same on all members.
  HostSegment(std::vector<int> team, size_t self, size_t slot_bytes, const Links& links);

  const std::vector<int>& team() const { return team_; }
  size_t slot_bytes() const { return slot_bytes_; }
  State state() const { return state_; }
  // The first member makes the memory, and each tells all others whether it has mapped it. So all
  // come to the same state. Call this while it is closed. Returns true if anything moved.
  bool open_some();

  // Room for the next superstep's bytes.
  std::byte* slot(size_t number, const Layout& layout) const;
  void post(const Header& header);
  // Copies the headers that have arrived. Returns true once all have.
  bool collect();
  // The members' headers. Those that have yet to arrive are stale.
  std::span<const Header> headers() const { return headers_; }
  // The members whose headers have yet to arrive, or who are awaited while it opens.
  std::span<const size_t> missing() const { return missing_; }
  // The first `length` bytes of this rank's part of a member's slot. Throws ProtocolError.
  const std::byte* part(size_t member, size_t number, size_t length) const;

  // Whether some member has yet to post, and all that have agree with this rank's digest.
  bool waits() const;
  void add_awaited(std::vector<int>& ranks) const;
  // Asks to be woken, through its link, by a member that has yet to post.
  void arm();
  // Whether a member that has yet to post last ran on this thread's core.
  bool awaits_own_core() const;

 private:
  struct Post;
  struct Control;

  Control& control() const { return *reinterpret_cast<Control*>(memory_); }
  Post& post_of(size_t member, uint32_t superstep) const;
  bool has_posted(size_t member) const;
  size_t bytes() const;
  size_t size_of(const Layout& layout) const;
  std::byte* slot_of(size_t member, uint32_t superstep, size_t number, size_t size) const;
  Link& link(size_t member) const { return *links_[team_[member]]; }
  bool all_local() const;
  uint64_t offer();
  uint64_t accept(uint64_t id);
  void expect_all();

  const std::vector<int> team_;
  const size_t self_;
  const size_t slot_bytes_;
  const Links& links_;
  State state_ = State::kClosed;
  std::optional<uint64_t> id_;  // The region's id, or zero if this rank does without it.
  std::vector<size_t> untold_;
  bool all_have_mapped_ = true;
  std::shared_ptr<const Mapping> mapping_;
  std::byte* memory_ = nullptr;
  uint32_t superstep_ = 0;
  std::vector<Header> headers_;
  std::vector<size_t> missing_;
};

}  // namespace pgsdk
