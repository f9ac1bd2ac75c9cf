#include "core/transport/shm/shm_link.h"

#include <sched.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include "core/common/failure.h"
#include "core/common/limits.h"
#include "core/memory/copy.h"
#include "core/memory/mapping.h"
#include "core/memory/peer_memory.h"
#include "core/transport/shm/shm_socket.h"

namespace pgsdk {
namespace {

// A lane has a ring of slots each way, and a pool of buffers for the bodies that no slot holds.
// The reader of a buffer keeps it for its own next frame: it then writes to lines that its cache
// already owns, which between distant cores is over twice as fast as a ring of bytes each way.
//
// Set by `python -m pgsdk bench --ops allreduce`.
constexpr size_t kMaxBufferBytes = 64 * kKiB;
constexpr uint32_t kBuffers = 16;
// A side that has this many, free or under way, gives buffers back, so the other is never stuck.
constexpr uint32_t kMostBuffersHeld = 12;

// A frame's head, with its body if that is small. CPUs fetch lines in pairs, so the reader gets
// both with one cache miss.
struct alignas(2 * kCacheLine) Slot {
  std::atomic<uint32_t> number;  // of the frame, from 1; written last
  uint32_t size : 24;
  uint32_t buffer : 8;
  Head head;
  std::array<std::byte, 96> body;
};
static_assert(sizeof(Slot) == 2 * kCacheLine);

// In place of a buffer's number, this says that the slot's body is a Loan.
constexpr uint32_t kLent = 255;
struct Loan {
  uint64_t region;  // if zero, the offset is an address in the lender's process
  uint64_t offset;
  uint64_t length;
  uint64_t number;  // among the lane's loans, from 1
};
static_assert(sizeof(Loan) <= sizeof(Slot::body));

// What a reader tells the writer. Two lines apart from others, as CPUs fetch lines in pairs.
struct alignas(2 * kCacheLine) Receipts {
  std::atomic<uint32_t> frames;
  std::atomic<uint32_t> buffers_kept;
  std::atomic<uint32_t> buffers_returned;  // a bit for each
};

struct alignas(2 * kCacheLine) Alarm {
  std::atomic<uint32_t> lanes;  // a bit for each lane whose activity should wake this side
  std::atomic<int> core;        // that this side last ran on, from 1
};

// What a writer tells the reader.
struct alignas(2 * kCacheLine) Recalls {
  std::atomic<uint64_t> loans;  // the number of the last that is void
};

// A segment is this, then each lane's two rings, then each lane's buffers.
struct Control {
  std::array<Alarm, 2> alarms;
  std::array<std::array<Receipts, 2>, kLaneCount> receipts;
  std::array<std::array<Recalls, 2>, kLaneCount> recalls;
  alignas(2 * kCacheLine) std::array<Landmark, 2> landmarks;
};

struct Geometry {
  explicit Geometry(int size)
      : slots(std::clamp<size_t>(std::bit_floor(share_per_peer(kLinkBudget, size) / kKiB), 8, 128)),
        buffers_offset(sizeof(Control) + (2 * kLaneCount * slots * sizeof(Slot))),
        buffer_bytes(std::min(
            kMaxBufferBytes,
            round_down((share_per_peer(kLinkBudget, size) - buffers_offset) / kLaneCount / kBuffers,
                       kCacheLine))) {}

  size_t segment_bytes() const { return buffers_offset + (kLaneCount * kBuffers * buffer_bytes); }

  uint32_t slots;  // a power of two, so the counts of frames may wrap
  size_t buffers_offset;
  size_t buffer_bytes;
};

void full_fence() { __sync_synchronize(); }

// One side's end of a lane.
class LaneEnd {
 public:
  LaneEnd(std::byte* segment, const Geometry& geometry, size_t lane, size_t side)
      : slots_(geometry.slots),
        buffer_bytes_(geometry.buffer_bytes),
        out_(ring(segment, (2 * lane) + side)),
        in_(ring(segment, (2 * lane) + 1 - side)),
        buffers_(segment + geometry.buffers_offset + (lane * kBuffers * buffer_bytes_)),
        own_(reinterpret_cast<Control*>(segment)->receipts[lane][side]),
        peers_(reinterpret_cast<Control*>(segment)->receipts[lane][1 - side]),
        own_recalls_(reinterpret_cast<Control*>(segment)->recalls[lane][side]),
        peers_recalls_(reinterpret_cast<Control*>(segment)->recalls[lane][1 - side]) {
    for (uint32_t buffer = side; buffer < kBuffers; buffer += 2) add_free(buffer);
  }

  bool can_send(size_t size) {
    if (!has_free_slot()) return false;
    if (is_inline(size) || free_count_ > 0) return true;
    if (peers_.buffers_returned.load() == 0) return false;
    const uint32_t returned = peers_.buffers_returned.exchange(0);
    for (uint32_t buffer = 0; buffer < kBuffers; ++buffer) {
      if (((returned >> buffer) & 1U) != 0) add_free(buffer);
    }
    return free_count_ > 0;
  }

  void send(const Head& head, Bytes body) {
    const uint32_t buffer = is_inline(body.size()) ? 0 : free_[--free_count_];
    std::byte* to = body_of(next_out(), buffer, body.size());
    if (!body.empty() && to != body.data()) copy_chunk(to, body.data(), body.size());
    publish(head, buffer, body.size());
  }

  std::byte* room_for(size_t size) const {
    return is_inline(size) ? nullptr : buffers_ + (free_[free_count_ - 1] * buffer_bytes_);
  }

  // Only after can_send.
  void lend(const Head& head, Bytes body, const Region* region) {
    const auto base = reinterpret_cast<uintptr_t>(region != nullptr ? region->base() : nullptr);
    const Loan loan{region != nullptr ? region->id() : 0,
                    reinterpret_cast<uintptr_t>(body.data()) - base, body.size(), ++loans_};
    std::memcpy(next_out().body.data(), &loan, sizeof(loan));
    publish(head, kLent, sizeof(loan));
    last_loan_ = sent_;
    lending_ = true;
  }

  uint32_t unread() const { return sent_ - peers_.frames.load(); }

  bool all_returned() const {
    // Acquire: the peer has read all that it will of the frames that this counts.
    lending_ = lending_ &&
               static_cast<int32_t>(peers_.frames.load(std::memory_order_acquire) - last_loan_) < 0;
    return !lending_;
  }

  void recall() {
    if (!std::exchange(lending_, false)) return;
    own_recalls_.loans.store(loans_);
    full_fence();  // with the one below: whoever has seen the memory change sees this too
  }

  bool recalled() const {
    full_fence();
    return lender_gone_ || peers_recalls_.loans.load() >= peeked_loan_.number;
  }

  void fetch(int peer, const PeerMemory& memory, size_t offset, std::span<std::byte> out) {
    const int error = memory.read(peeked_loan_.offset + offset, out.data(), out.size());
    lender_gone_ |= error == ESRCH;
    if (error == 0 || recalled()) return;
    throw ProtocolError(peer, "a tensor that could not be read here (" +
                                  std::generic_category().message(error) +
                                  "). Pass a clone of it, or use TCP");
  }

  std::byte* reusable_body() {
    if (is_inline(peeked_size_) || !has_free_slot() || !may_keep()) return nullptr;
    return buffers_ + (peeked_buffer_ * buffer_bytes_);
  }

  void send_back(const Head& head) {
    count_as_kept();
    publish(head, peeked_buffer_, peeked_size_);
    count_as_taken();
  }

  std::optional<Frame> peek(int peer, ShmSocket& socket) {
    Slot& slot = in_[taken_ & (slots_ - 1)];
    // Acquire: pairs with the store in publish.
    if (slot.number.load(std::memory_order_acquire) != taken_ + 1) return std::nullopt;
    if (slot.buffer == kLent) return borrow(slot, peer, socket);
    peeked_size_ = slot.size;
    peeked_buffer_ = slot.buffer % kBuffers;
    if (peeked_size_ > buffer_bytes_) throw oversized_frame(peer, peeked_size_, buffer_bytes_);
    return Frame{slot.head, {body_of(slot, peeked_buffer_, peeked_size_), peeked_size_}};
  }

  bool peeked_full_buffer() const { return peeked_size_ == buffer_bytes_; }

  void pop() {
    if (!is_inline(peeked_size_)) keep_or_return(peeked_buffer_);
    count_as_taken();
  }

 private:
  static bool is_inline(size_t size) { return size <= sizeof(Slot::body); }

  Frame borrow(const Slot& slot, int peer, ShmSocket& socket) {
    Loan& loan = peeked_loan_;
    std::memcpy(&loan, slot.body.data(), sizeof(loan));
    peeked_size_ = 0;
    const size_t limit = loan.region == 0 ? kMaxFetch : kMaxChunk;
    if (loan.length > limit) throw oversized_frame(peer, loan.length, limit);
    if (loan.region == 0) return {slot.head, {}, true, loan.length};
    const std::optional<Bytes> body = socket.borrow(peer, loan.region, loan.offset, loan.length);
    if (!body && !recalled()) {
      throw ProtocolError(
          peer,
          "memory that could not be mapped here, where descriptors (ulimit -n) or address "
          "space (ulimit -v, sysctl vm.max_map_count) may have run out");
    }
    return {slot.head, body.value_or(Bytes()), true};
  }

  Slot* ring(std::byte* segment, size_t index) const {
    return reinterpret_cast<Slot*>(segment + sizeof(Control)) + (index * slots_);
  }

  std::byte* body_of(Slot& slot, uint32_t buffer, size_t size) const {
    return is_inline(size) ? slot.body.data() : buffers_ + (buffer * buffer_bytes_);
  }

  void add_free(uint32_t buffer) {
    if (free_count_ < kBuffers) free_[free_count_++] = buffer;
  }

  Slot& next_out() const { return out_[sent_ & (slots_ - 1)]; }

  bool has_free_slot() {
    // Acquire: the peer is done with the slots that this counts.
    if (sent_ - taken_by_peer_ >= slots_)
      taken_by_peer_ = peers_.frames.load(std::memory_order_acquire);
    return sent_ - taken_by_peer_ < slots_;
  }

  void publish(const Head& head, uint32_t buffer, size_t size) {
    Slot& slot = next_out();
    slot.size = size;
    slot.buffer = buffer;
    slot.head = head;
    slot.number.store(++sent_, std::memory_order_release);  // pairs with the load in peek
  }

  // Release: pairs with the load in has_free_slot.
  void count_as_taken() { own_.frames.store(++taken_, std::memory_order_release); }
  // Relaxed, here and below: a stale count only makes a side give back what it might have kept.
  void count_as_kept() { own_.buffers_kept.store(++kept_, std::memory_order_relaxed); }

  bool may_keep() {
    const auto below_limit = [&] {
      return (kBuffers / 2) + kept_ - kept_by_peer_ < kMostBuffersHeld;
    };
    if (!below_limit()) kept_by_peer_ = peers_.buffers_kept.load(std::memory_order_relaxed);
    return below_limit();
  }

  void keep_or_return(uint32_t buffer) {
    if (may_keep()) {
      add_free(buffer);
      count_as_kept();
    } else {
      own_.buffers_returned.fetch_or(1U << buffer);
    }
  }

  uint32_t slots_;
  size_t buffer_bytes_;
  Slot* out_;
  Slot* in_;
  std::byte* buffers_;
  Receipts& own_;
  Receipts& peers_;
  Recalls& own_recalls_;
  Recalls& peers_recalls_;

  uint32_t sent_ = 0;
  uint32_t taken_ = 0;
  uint32_t kept_ = 0;
  uint32_t taken_by_peer_ = 0;  // as last seen
  uint32_t kept_by_peer_ = 0;
  uint32_t peeked_size_ = 0;
  uint32_t peeked_buffer_ = 0;
  Loan peeked_loan_{};
  bool lender_gone_ = false;
  uint64_t loans_ = 0;
  uint32_t last_loan_ = 0;  // the number of its frame
  mutable bool lending_ = false;
  uint32_t free_count_ = 0;
  std::array<uint32_t, kBuffers> free_{};  // the warmest last
};

class ShmLink final : public Link {
 public:
  ShmLink(int peer, size_t side, Geometry geometry, Descriptor socket, int memory_fd)
      : peer_(peer),
        max_body_(geometry.buffer_bytes),
        socket_(std::move(socket)),
        mapping_(memory_fd, geometry.segment_bytes(), Mapping::Use::kLink),
        own_alarm_(&control().alarms[side]),
        peer_alarm_(&control().alarms[1 - side]),
        peer_memory_(socket_.fd(), control().landmarks[side], control().landmarks[1 - side]),
        lanes_{LaneEnd(mapping_.data(), geometry, 0, side),
               LaneEnd(mapping_.data(), geometry, 1, side)} {}

  size_t max_body() const override { return max_body_; }
  bool can_send(Lane lane, size_t size) override { return lanes_[index(lane)].can_send(size); }
  std::optional<Frame> peek(Lane lane) override { return lanes_[index(lane)].peek(peer_, socket_); }

  void send(Lane lane, const Head& head, Bytes body) override {
    lanes_[index(lane)].send(head, body);
    active_lanes_ |= bit(lane);
  }

  std::byte* room_for(Lane lane, size_t size) override {
    return lanes_[index(lane)].room_for(size);
  }

  void fetch(Lane lane, size_t offset, std::span<std::byte> out) override {
    lanes_[index(lane)].fetch(peer_, peer_memory_, offset, out);
  }

  void pop(Lane lane) override {
    if (lanes_[index(lane)].peeked_full_buffer()) peer_memory_.probe();
    lanes_[index(lane)].pop();
    active_lanes_ |= bit(lane);
  }

  std::byte* reusable_body(Lane lane) override { return lanes_[index(lane)].reusable_body(); }

  void send_back(Lane lane, const Head& head) override {
    lanes_[index(lane)].send_back(head);
    active_lanes_ |= bit(lane);
  }

  bool lend(Lane lane, const Head& head, Bytes body, const Region* region) override {
    if (!can_send(lane, 0)) return false;
    if (region != nullptr ? !socket_.share(*region) : !peer_memory_.peer_can_read()) return false;
    lanes_[index(lane)].lend(head, body, region);
    active_lanes_ |= bit(lane);
    return true;
  }

  size_t unread(Lane lane) const override { return lanes_[index(lane)].unread(); }

  void recall() override {
    for (LaneEnd& lane : lanes_) lane.recall();
  }

  bool recalled(Lane lane) const override { return lanes_[index(lane)].recalled(); }
  bool flushed(Lane lane) const override { return lanes_[index(lane)].all_returned(); }

  bool flush() override {
    if (active_lanes_ == 0) return socket_.took_ring();
    // Relaxed, here and below: only a hint.
    if (const int core = sched_getcpu() + 1; std::exchange(core_, core) != core) {
      own_alarm_->core.store(core, std::memory_order_relaxed);
    }
    // With the fence in arm: either the peer sees our frames, or we see its alarm.
    full_fence();
    if ((peer_alarm_->lanes.load() & std::exchange(active_lanes_, 0)) != 0) {
      peer_alarm_->lanes.store(0);
      socket_.ring();
    }
    return socket_.took_ring();
  }

  Rivalry rivalry() const override {
    const int core = peer_alarm_->core.load(std::memory_order_relaxed);
    if (core == 0) return Rivalry::kUnknown;
    return core == sched_getcpu() + 1 ? Rivalry::kSameCore : Rivalry::kNone;
  }

  void renumber(int peer) override { peer_ = peer; }
  void refresh() override { socket_.drain(); }
  bool ended(Lane /*lane*/) const override { return socket_.ended(); }

  void arm(bool collective, std::vector<pollfd>& events) override {
    if (socket_.ended()) return;
    own_alarm_->lanes.store(bit(Lane::kMessage) | (collective ? bit(Lane::kCollective) : 0));
    full_fence();
    events.push_back({socket_.fd(), POLLIN, 0});
  }

 private:
  Control& control() const { return *reinterpret_cast<Control*>(mapping_.data()); }
  static size_t index(Lane lane) { return static_cast<size_t>(lane); }
  static uint32_t bit(Lane lane) { return 1U << index(lane); }

  int peer_;
  size_t max_body_;
  ShmSocket socket_;
  Mapping mapping_;
  Alarm* own_alarm_;
  Alarm* peer_alarm_;
  PeerMemory peer_memory_;
  std::array<LaneEnd, kLaneCount> lanes_;
  uint32_t active_lanes_ = 0;
  int core_ = 0;
};

}  // namespace

size_t shm_segment_bytes(int size) { return Geometry(size).segment_bytes(); }
size_t shm_max_body(int size) { return Geometry(size).buffer_bytes; }

std::unique_ptr<Link> make_shm_link(int peer, bool first, int size, Descriptor socket,
                                    int memory_fd) {
  struct stat file{};
  checked(fstat(memory_fd, &file), "inspecting shared memory");
  if (std::cmp_not_equal(file.st_size, shm_segment_bytes(size))) {
    throw Failure(Cause::kPeer, "a peer shared memory of the wrong size.", {peer});
  }
  return std::make_unique<ShmLink>(peer, first ? 0 : 1, Geometry(size), std::move(socket),
                                   memory_fd);
}

}  // namespace pgsdk
