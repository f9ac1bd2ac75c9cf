#include "core/transport/shm/shm_transport.h"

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
#include "core/transport/chunks.h"
#include "core/transport/shm/shm_socket.h"

namespace pgsdk {
namespace {

// Each lane has a ring of slots in each direction, and a pool of buffers for bodies that are too
// large for a slot. The reader of a buffer keeps it for its own next frame. It then writes to lines
// that its cache already owns, which between distant cores is over twice as fast as a ring of
// bytes.
//
// These sizes are set by `python -m pgsdk bench --ops allreduce`.
constexpr size_t kMinBufferBytes = 3 * kCacheLine;
constexpr uint32_t kBuffers = 16;
constexpr uint32_t kMinSlots = 8;
constexpr uint32_t kMaxSlots = 128;
constexpr int kMaxRanksWithLongRings = 4;
// A side that holds this many buffers gives further ones back, so that the other is never stuck.
constexpr uint32_t kMaxBuffersHeld = 12;

// A frame's head, with its body if that is small. CPUs fetch cache lines in pairs, so the reader
// gets both with one miss.
struct alignas(2 * kCacheLine) Slot {
  std::atomic<uint32_t> number;  // It counts frames from 1, and is written last.
  uint32_t size : 24;
  uint32_t buffer : 8;
  Head head;
  std::array<std::byte, 96> body;
};
static_assert(sizeof(Slot) == 2 * kCacheLine);

// In place of a buffer's number, these say that the slot's body is a `Reference`.
constexpr uint32_t kInOutbox = 254;
constexpr uint32_t kExposed = 255;
struct Reference {
  uint64_t region;  // If it is zero, the offset is an address in the sender's process.
  uint64_t offset;
  uint64_t length;
  uint64_t number;  // It counts the lane's references to exposed memory, from 1.
};
static_assert(sizeof(Reference) <= sizeof(Slot::body));

// What a reader tells the writer. It has two cache lines to itself, as CPUs fetch them in pairs.
struct alignas(2 * kCacheLine) ReadCounters {
  std::atomic<uint32_t> frames;
  std::atomic<uint32_t> buffers_kept;
  std::atomic<uint32_t> buffers_returned;  // A bit for each.
};

struct alignas(2 * kCacheLine) WakeRequest {
  std::atomic<uint32_t> lanes;  // A bit for each lane whose activity should wake this side.
  std::atomic<int> core;        // The core that this side last ran on, plus one.
};

// What a writer tells the reader.
struct alignas(2 * kCacheLine) Revocations {
  std::atomic<uint64_t> references;  // The number of the last reference that is revoked.
};

// A segment starts with this. Each lane's two rings follow, and then each lane's buffers.
struct Control {
  std::array<WakeRequest, 2> wake_requests;
  std::array<std::array<ReadCounters, 2>, kLaneCount> counters;
  std::array<std::array<Revocations, 2>, kLaneCount> revocations;
  alignas(2 * kCacheLine) std::array<ProcessToken, 2> tokens;
};
static_assert(sizeof(Control) + (size_t{2} * kMinSlots * sizeof(Slot)) <= 4 * kKiB);

struct Geometry {
  explicit Geometry(int size) {
    const size_t budget = 2 * share_per_peer(kLinkBudget, size);  // Each end pays for a half.
    const auto most = static_cast<uint32_t>(
        std::clamp<size_t>(std::bit_floor(budget / (4 * kKiB)), kMinSlots, kMaxSlots));
    // In a larger group a collective touches every link, so it keeps to one page of each.
    slots = {size <= kMaxRanksWithLongRings ? most : kMinSlots, most};
    buffers_offset = ring_offset(kLaneCount, 0);
    const size_t room = (budget - buffers_offset) / kLaneCount / kBuffers;
    buffer_bytes = std::clamp(round_down(room, kCacheLine), kMinBufferBytes, kFullBufferBytes);
  }

  size_t ring_offset(size_t lane, size_t side) const {
    size_t before = side > 0 ? slots.at(lane) : 0;
    for (size_t earlier = 0; earlier < lane; ++earlier) before += size_t{2} * slots.at(earlier);
    return sizeof(Control) + (before * sizeof(Slot));
  }
  size_t segment_bytes() const { return buffers_offset + (kLaneCount * kBuffers * buffer_bytes); }

  // They are powers of two, so that the counts of frames may wrap.
  std::array<uint32_t, kLaneCount> slots{};
  size_t buffers_offset = 0;
  size_t buffer_bytes = 0;
};

void full_fence() { __sync_synchronize(); }

// One side's end of a lane.
class LaneEnd {
 public:
  LaneEnd(std::byte* segment, const Geometry& geometry, size_t lane, size_t side)
      : slots_(geometry.slots.at(lane)),
        buffer_bytes_(geometry.buffer_bytes),
        out_(reinterpret_cast<Slot*>(segment + geometry.ring_offset(lane, side))),
        in_(reinterpret_cast<Slot*>(segment + geometry.ring_offset(lane, 1 - side))),
        buffers_(segment + geometry.buffers_offset + (lane * kBuffers * buffer_bytes_)),
        own_(reinterpret_cast<Control*>(segment)->counters[lane][side]),
        peers_(reinterpret_cast<Control*>(segment)->counters[lane][1 - side]),
        own_revocations_(reinterpret_cast<Control*>(segment)->revocations[lane][side]),
        peers_revocations_(reinterpret_cast<Control*>(segment)->revocations[lane][1 - side]) {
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

  std::byte* send_buffer(size_t size) const {
    return is_inline(size) ? nullptr : buffers_ + (free_[free_count_ - 1] * buffer_bytes_);
  }

  bool can_refer(const Region& outbox, ShmSocket& socket) {
    if (own_outbox_ != outbox.id() && socket.share(outbox)) own_outbox_ = outbox.id();
    return own_outbox_ == outbox.id() && has_free_slot();
  }

  uint32_t refer(const Head& head, Bytes body, const Region& outbox) {
    send_reference(head, kInOutbox, body, &outbox);
    return sent_;
  }

  // Call this only after `can_send`.
  void expose(const Head& head, Bytes body, const Region* region) {
    ++references_;
    send_reference(head, kExposed, body, region);
    last_reference_ = sent_;
    exposing_ = true;
  }

  bool has_read(uint32_t number) const { return sent_ - number >= unread(); }
  uint32_t unread() const { return sent_ - peers_.frames.load(); }

  bool all_read() const {
    // Acquire: the peer has finished reading the frames that this counts.
    exposing_ = exposing_ && static_cast<int32_t>(peers_.frames.load(std::memory_order_acquire) -
                                                  last_reference_) < 0;
    return !exposing_;
  }

  void revoke() {
    if (!std::exchange(exposing_, false)) return;
    own_revocations_.references.store(references_);
    // With the fence in `revoked`: a peer that sees the memory change also sees this.
    full_fence();
  }

  bool revoked() const {
    full_fence();
    return owner_gone_ || peers_revocations_.references.load() >= peeked_reference_.number;
  }

  void fetch(int peer, const PeerMemory& memory, size_t offset, std::span<std::byte> out) {
    const int error = memory.read(peeked_reference_.offset + offset, out.data(), out.size());
    owner_gone_ |= error == ESRCH;
    if (error == 0 || revoked()) return;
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
    const uint32_t buffer = slot.buffer;
    if (buffer >= kInOutbox) return resolve(slot, buffer == kExposed, peer, socket);
    peeked_size_ = slot.size;
    peeked_buffer_ = buffer % kBuffers;
    if (peeked_size_ > buffer_bytes_) throw oversized_frame(peer, peeked_size_, buffer_bytes_);
    return Frame{slot.head, {body_of(slot, peeked_buffer_, peeked_size_), peeked_size_}};
  }

  // Whether the peer has had more to send than a buffer holds.
  bool carries_bulk() const { return peeked_size_ == buffer_bytes_ || peers_outbox_ != 0; }

  void pop() {
    if (!is_inline(peeked_size_)) keep_or_return(peeked_buffer_);
    count_as_taken();
  }

 private:
  static bool is_inline(size_t size) { return size <= sizeof(Slot::body); }

  void send_reference(const Head& head, uint32_t kind, Bytes body, const Region* region) {
    const auto base = reinterpret_cast<uintptr_t>(region != nullptr ? region->base() : nullptr);
    const Reference reference{region != nullptr ? region->id() : 0,
                              reinterpret_cast<uintptr_t>(body.data()) - base, body.size(),
                              references_};
    std::memcpy(next_out().body.data(), &reference, sizeof(reference));
    publish(head, kind, sizeof(reference));
  }

  Frame resolve(const Slot& slot, bool exposed, int peer, ShmSocket& socket) {
    Reference& reference = peeked_reference_;
    std::memcpy(&reference, slot.body.data(), sizeof(reference));
    peeked_size_ = 0;
    const bool fetched = exposed && reference.region == 0;
    const size_t limit = fetched ? kMaxFetch : kMaxChunk;
    if (reference.length > limit) throw oversized_frame(peer, reference.length, limit);
    if (fetched) return {slot.head, {}, true, reference.length};
    // Frames come in order, so none is left that refers to the outbox of an earlier membership.
    if (!exposed && reference.region != peers_outbox_) {
      socket.forget(std::exchange(peers_outbox_, reference.region));
    }
    if (!mapping_ || mapped_region_ != reference.region) mapping_ = socket.find(reference.region);
    mapped_region_ = reference.region;
    if (!mapping_ && exposed && revoked()) return {slot.head, {}, true};
    if (!mapping_) {
      throw ProtocolError(
          peer,
          "memory that could not be mapped here, where descriptors (ulimit -n) or address "
          "space (ulimit -v, sysctl vm.max_map_count) may have run out");
    }
    if (reference.offset > mapping_->size() ||
        reference.length > mapping_->size() - reference.offset) {
      throw ProtocolError(peer, "a reference that lies outside its memory");
    }
    return {slot.head, {mapping_->data() + reference.offset, reference.length}, exposed};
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
    // Release: pairs with the load in peek.
    slot.number.store(++sent_, std::memory_order_release);
  }

  // Release: pairs with the load in has_free_slot.
  void count_as_taken() { own_.frames.store(++taken_, std::memory_order_release); }
  // Relaxed, here and below: a stale count only makes a side give back what it might have kept.
  void count_as_kept() { own_.buffers_kept.store(++kept_, std::memory_order_relaxed); }

  bool may_keep() {
    const auto below_limit = [&] {
      return (kBuffers / 2) + kept_ - kept_by_peer_ < kMaxBuffersHeld;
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
  ReadCounters& own_;
  ReadCounters& peers_;
  Revocations& own_revocations_;
  Revocations& peers_revocations_;

  uint32_t sent_ = 0;
  uint32_t taken_ = 0;
  uint32_t kept_ = 0;
  uint32_t taken_by_peer_ = 0;  // As it was last read.
  uint32_t kept_by_peer_ = 0;
  uint32_t peeked_size_ = 0;
  uint32_t peeked_buffer_ = 0;
  Reference peeked_reference_{};
  uint64_t own_outbox_ = 0;  // The ids of the regions.
  uint64_t peers_outbox_ = 0;
  uint64_t mapped_region_ = 0;
  std::shared_ptr<const Mapping> mapping_;  // The region that was last referred to.
  bool owner_gone_ = false;
  uint64_t references_ = 0;
  uint32_t last_reference_ = 0;  // The number of the last reference's frame.
  mutable bool exposing_ = false;
  uint32_t free_count_ = 0;
  std::array<uint32_t, kBuffers> free_{};  // The most recently used one is last.
};

class ShmTransport final : public Transport, private SharedMemory {
 public:
  ShmTransport(int peer, size_t side, Geometry geometry, Descriptor socket, int memory_fd)
      : Transport(peer, geometry.buffer_bytes),
        socket_(std::move(socket)),
        mapping_(memory_fd, geometry.segment_bytes(), Mapping::Use::kLink),
        own_request_(&control().wake_requests[side]),
        peer_request_(&control().wake_requests[1 - side]),
        peer_memory_(socket_.fd(), control().tokens[side], control().tokens[1 - side]),
        lanes_{LaneEnd(mapping_.data(), geometry, 0, side),
               LaneEnd(mapping_.data(), geometry, 1, side)} {}

  bool can_send(Lane lane, size_t size) override { return lanes_[index(lane)].can_send(size); }
  std::optional<Frame> peek(Lane lane) override { return lanes_[index(lane)].peek(peer, socket_); }

  void send(Lane lane, const Head& head, Bytes body) override {
    lanes_[index(lane)].send(head, body);
    active_lanes_ |= bit(lane);
  }

  std::byte* send_buffer(Lane lane, size_t size) override {
    return lanes_[index(lane)].send_buffer(size);
  }

  void fetch(Lane lane, size_t offset, std::span<std::byte> out) override {
    lanes_[index(lane)].fetch(peer, peer_memory_, offset, out);
  }

  void pop(Lane lane) override {
    if (lanes_[index(lane)].carries_bulk()) peer_memory_.probe();
    lanes_[index(lane)].pop();
    active_lanes_ |= bit(lane);
  }

  std::byte* reusable_body(Lane lane) override { return lanes_[index(lane)].reusable_body(); }

  void send_back(Lane lane, const Head& head) override {
    lanes_[index(lane)].send_back(head);
    active_lanes_ |= bit(lane);
  }

  bool can_refer(Lane lane, const Region& outbox) override {
    return lanes_[index(lane)].can_refer(outbox, socket_);
  }

  uint32_t refer(Lane lane, const Head& head, Bytes body, const Region& outbox) override {
    active_lanes_ |= bit(lane);
    return lanes_[index(lane)].refer(head, body, outbox);
  }

  bool has_read(Lane lane, uint32_t number) const override {
    return lanes_[index(lane)].has_read(number);
  }

  bool expose(Lane lane, const Head& head, Bytes body, const Region* region) override {
    if (!can_send(lane, 0)) return false;
    if (region != nullptr ? !socket_.share(*region) : !peer_memory_.peer_can_read()) return false;
    lanes_[index(lane)].expose(head, body, region);
    active_lanes_ |= bit(lane);
    return true;
  }

  size_t unread(Lane lane) const override { return lanes_[index(lane)].unread(); }

  void revoke() override {
    for (LaneEnd& lane : lanes_) lane.revoke();
  }

  bool revoked(Lane lane) const override { return lanes_[index(lane)].revoked(); }
  bool flushed(Lane lane) const override { return lanes_[index(lane)].all_read(); }

  bool flush() override {
    if (active_lanes_ == 0) return socket_.took_wake_up();
    // Relaxed, here and below: it is only a hint.
    if (const int core = sched_getcpu() + 1; std::exchange(core_, core) != core) {
      own_request_->core.store(core, std::memory_order_relaxed);
    }
    // With the fence in `arm`: either the peer sees our frames, or we see its request to be woken.
    full_fence();
    if ((peer_request_->lanes.load() & std::exchange(active_lanes_, 0)) != 0) {
      peer_request_->lanes.store(0);
      socket_.wake_peer();
    }
    return socket_.took_wake_up();
  }

  CoreSharing core_sharing() const override {
    const int core = peer_request_->core.load(std::memory_order_relaxed);
    if (core == 0) return CoreSharing::kUnknown;
    return core == sched_getcpu() + 1 ? CoreSharing::kSameCore : CoreSharing::kNone;
  }

  SharedMemory* shared_memory() override { return this; }
  LocalPeer* local_peer() override { return &socket_; }
  void refresh() override { socket_.drain(); }
  bool ended(Lane /*lane*/) const override { return socket_.ended(); }

  void arm(bool collective, std::vector<pollfd>& events) override {
    if (socket_.ended()) return;
    own_request_->lanes.store(bit(Lane::kMessage) | (collective ? bit(Lane::kCollective) : 0));
    full_fence();
    events.push_back({socket_.fd(), POLLIN, 0});
  }

 private:
  Control& control() const { return *reinterpret_cast<Control*>(mapping_.data()); }
  static size_t index(Lane lane) { return static_cast<size_t>(lane); }
  static uint32_t bit(Lane lane) { return 1U << index(lane); }

  ShmSocket socket_;
  Mapping mapping_;
  WakeRequest* own_request_;
  WakeRequest* peer_request_;
  PeerMemory peer_memory_;
  std::array<LaneEnd, kLaneCount> lanes_;
  uint32_t active_lanes_ = 0;
  int core_ = 0;
};

}  // namespace

size_t shm_segment_bytes(int size) { return Geometry(size).segment_bytes(); }
size_t shm_max_body(int size) { return Geometry(size).buffer_bytes; }

std::unique_ptr<Transport> make_shm_transport(int peer, bool first, int size, Descriptor socket,
                                              int memory_fd) {
  struct stat file{};
  checked(fstat(memory_fd, &file), "inspecting shared memory");
  if (std::cmp_not_equal(file.st_size, shm_segment_bytes(size))) {
    throw Failure(Cause::kPeer, "a peer shared memory of the wrong size.", {peer});
  }
  return std::make_unique<ShmTransport>(peer, first ? 0 : 1, Geometry(size), std::move(socket),
                                        memory_fd);
}

}  // namespace pgsdk
