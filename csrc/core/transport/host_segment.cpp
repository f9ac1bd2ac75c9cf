#include "core/transport/host_segment.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <system_error>

namespace pgsdk {
namespace {

// The kind of the frames that open a segment. Their `first` is its id, or zero.
constexpr uint32_t kOpening = 3;

// Slots come in sizes that grow fourfold, and all members' slots of one size lie side by side. So
// small slots share pages.
size_t slot_size_for(size_t bytes) {
  const auto bits = static_cast<size_t>(std::bit_width(std::max(bytes, kCacheLine) - 1));
  return size_t{1} << round_up(bits, 2);
}

// The room that a slot of each smaller size takes.
constexpr size_t room_below(size_t size) { return (size - kCacheLine) / 3; }

}  // namespace

struct alignas(kCacheLine) HostSegment::Post {
  std::atomic<uint32_t> superstep;  // It counts from 1, and is written last.
  std::atomic<int32_t> core;
  Header header;
};

// The segment starts with this, and the slots follow.
struct alignas(4 * kKiB) HostSegment::Control {
  std::array<std::array<Post, kMaxMembers>, 2> posts;
  // For each member, a bit for each of those that it must wake when it posts.
  std::array<std::atomic<uint64_t>, kMaxMembers> sleepers;
};

HostSegment::HostSegment(std::vector<int> team, size_t self, size_t slot_bytes, const Links& links)
    : team_(std::move(team)),
      self_(self),
      slot_bytes_(slot_bytes),
      links_(links),
      headers_(team_.size()) {
  expect_all();
  untold_ = missing_;
}

// The list starts after this rank, so that sleepers do not all ask the same member to wake them.
void HostSegment::expect_all() {
  missing_.clear();
  for (size_t member = self_ + 1; member < team_.size(); ++member) missing_.push_back(member);
  for (size_t member = 0; member < self_; ++member) missing_.push_back(member);
}

// ---- Opening

bool HostSegment::all_local() const {
  const auto is_local = [&](size_t member) { return link(member).transport()->local_peer(); };
  return std::ranges::all_of(untold_, is_local);
}

uint64_t HostSegment::offer() try {
  const auto region =
      std::make_shared<Region>(Region::kHeaderBytes + bytes(), Region::Use::kHostSegment);
  for (const size_t member : untold_) {
    if (!link(member).transport()->local_peer()->share(*region)) return 0;
  }
  // A mapping of its own outlives the region, and so the segment keeps no descriptor.
  mapping_ = std::make_shared<Mapping>(region->fd(), region->bytes(), Mapping::Use::kLink);
  return region->id();
} catch (const std::system_error&) {
  return 0;  // The links are slower, but need no further descriptor or mapping.
}

uint64_t HostSegment::accept(uint64_t id) {
  LocalPeer& first = *link(0).transport()->local_peer();
  mapping_ = first.find(id);
  first.forget(id);
  const bool fits = mapping_ && mapping_->size() == Region::kHeaderBytes + bytes();
  return fits && mapping_->allow_writes() ? id : 0;
}

bool HostSegment::open_some() {
  constexpr Lane kLane = Lane::kCollective;
  bool connected = true;
  for (const size_t member : untold_) connected &= link(member).open();
  if (!connected) return false;
  if (self_ == 0 && !id_) id_ = all_local() ? offer() : 0;
  const size_t heard = std::erase_if(missing_, [&](size_t member) {
    const std::optional<Frame> frame = link(member).peek(kLane);
    if (!frame) return false;
    const Head head = frame->head;
    if (head.kind != kOpening) throw ProtocolError(team_[member], "data before its segment opened");
    link(member).pop(kLane);
    if (member == 0) id_ = head.first != 0 && all_local() ? accept(head.first) : 0;
    all_have_mapped_ &= head.first != 0;
    return true;
  });
  const size_t told = std::erase_if(untold_, [&](size_t member) {
    if (!id_ || !link(member).can_send(kLane, 0)) return false;
    link(member).send(kLane, {kOpening, 0, *id_}, {});
    return true;
  });
  const auto flushed = [&](int rank) { return !links_[rank] || links_[rank]->flushed(kLane); };
  if (!missing_.empty() || !untold_.empty() || !std::ranges::all_of(team_, flushed)) {
    return heard + told > 0;
  }
  state_ = all_have_mapped_ && id_ != 0 ? State::kOpen : State::kUnavailable;
  if (state_ == State::kOpen) {
    memory_ = mapping_->data() + Region::kHeaderBytes;
  } else {
    mapping_.reset();
  }
  return true;
}

// ---- Slots

size_t HostSegment::bytes() const {
  return sizeof(Control) +
         (2 * kSlotsAtOnce * team_.size() * room_below(4 * slot_size_for(slot_bytes_)));
}

size_t HostSegment::size_of(const Layout& layout) const {
  return slot_size_for(layout.stride > 0 ? layout.stride * team_.size()
                                         : std::min<size_t>(layout.limit, layout.longest));
}

std::byte* HostSegment::slot_of(size_t member, uint32_t superstep, size_t number,
                                size_t size) const {
  const size_t index = ((((superstep % 2) * kSlotsAtOnce) + number) * team_.size()) + member;
  const size_t smaller = 2 * kSlotsAtOnce * team_.size() * room_below(size);
  return memory_ + sizeof(Control) + smaller + (index * size);
}

std::byte* HostSegment::slot(size_t number, const Layout& layout) const {
  return slot_of(self_, superstep_ + 1, number, size_of(layout));
}

const std::byte* HostSegment::part(size_t member, size_t number, size_t length) const {
  const Layout& layout = headers_[member].slots[number];
  const size_t size = size_of(layout);
  const size_t offset = self_ * layout.stride;
  if (length > std::min<size_t>(layout.limit, layout.longest) ||
      size > slot_size_for(slot_bytes_) || offset + length > size) {
    throw ProtocolError(team_[member], "a part that lies outside its slot");
  }
  return slot_of(member, superstep_, number, size) + offset;
}

// ---- Headers

HostSegment::Post& HostSegment::post_of(size_t member, uint32_t superstep) const {
  static_assert(sizeof(Post) == kCacheLine);
  return control().posts[superstep % 2][member];
}

// The atomics here are all sequentially consistent. So of two members, the later to post sees the
// earlier's header; and either a sleeper sees a post, or its writer sees the sleeper.
bool HostSegment::has_posted(size_t member) const {
  return post_of(member, superstep_).superstep == superstep_;
}

void HostSegment::post(const Header& header) {
  Post& own = post_of(self_, ++superstep_);
  own.core.store(sched_getcpu(), std::memory_order_relaxed);  // Relaxed: it is only a hint.
  own.header = headers_[self_] = header;
  own.superstep = superstep_;
  expect_all();
  if (control().sleepers[self_] == 0) return;
  const uint64_t sleepers = control().sleepers[self_].exchange(0);
  for (const size_t member : missing_) {
    if (((sleepers >> member) & 1U) != 0) link(member).transport()->local_peer()->wake_peer();
  }
}

bool HostSegment::collect() {
  std::erase_if(missing_, [&](size_t member) {
    if (!has_posted(member)) return false;
    headers_[member] = post_of(member, superstep_).header;
    return true;
  });
  return missing_.empty();
}

bool HostSegment::waits() const {
  if (state_ != State::kOpen) return false;
  bool any_late = false;
  for (const size_t member : missing_) {
    if (!has_posted(member)) {
      any_late = true;
    } else if (post_of(member, superstep_).header.digest != headers_[self_].digest) {
      return false;
    }
  }
  return any_late;
}

void HostSegment::add_awaited(std::vector<int>& ranks) const {
  for (const size_t member : missing_) {
    if (state_ != State::kOpen || !has_posted(member)) ranks.push_back(team_[member]);
  }
}

void HostSegment::arm() {
  if (state_ != State::kOpen) return;
  for (const size_t member : missing_) {
    if (has_posted(member)) continue;
    control().sleepers[member] |= uint64_t{1} << self_;
    if (!has_posted(member)) return;
  }
}

bool HostSegment::awaits_own_core() const {
  const int core = sched_getcpu();
  const auto ran_here = [&](size_t member) { return post_of(member, superstep_ - 1).core == core; };
  return std::ranges::any_of(missing_, ran_here);
}

}  // namespace pgsdk
