#include "core/shm_link.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/failure.h"
#include "core/limits.h"

namespace pgsdk {
namespace {

// Set by `python -m pgsdk bench --ops allreduce`.
constexpr size_t kMaxRingBytes = 512 * kKiB;
constexpr size_t kFramesPerRing = 8;

// A frame's head, with its body if that is small: the reader gets both with one cache miss.
struct alignas(kCacheLine) Slot {
  std::atomic<uint32_t> number;  // of the frame, from 1; written last
  uint32_t size;
  Head head;
  std::array<std::byte, 32> body;
};
static_assert(sizeof(Slot) == kCacheLine);

// Two lines apart, as CPUs fetch lines in pairs.
struct alignas(2 * kCacheLine) Counter {
  std::atomic<uint32_t> frames;
  std::atomic<uint32_t> bytes;
};

struct alignas(2 * kCacheLine) Alarm {
  std::atomic<uint32_t> lanes;  // a bit for each lane whose activity should wake this side
};

// A segment is this, then the slots and the bodies of each of four rings.
struct Control {
  std::array<Alarm, 2> alarms;
  std::array<Counter, 2 * kLaneCount> taken;
};

struct Geometry {
  explicit Geometry(int size)
      : body_bytes(
            std::min(kMaxRingBytes,
                     std::bit_floor((share_per_peer(kLinkBudget, size) - sizeof(Control)) / 5))),
        slots(std::min<size_t>(256, body_bytes / 4 / sizeof(Slot))) {}

  size_t ring_bytes() const { return (slots * sizeof(Slot)) + body_bytes; }
  size_t segment_bytes() const { return sizeof(Control) + (2 * kLaneCount * ring_bytes()); }

  uint32_t body_bytes;  // both are powers of two, so the counters may wrap
  uint32_t slots;
};

class Mapping {
 public:
  Mapping(int fd, size_t bytes)
      : address_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)), bytes_(bytes) {
    checked(address_ == MAP_FAILED ? -1 : 0, "mapping shared memory");
    madvise(address_, bytes_, MADV_DONTFORK);
  }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    if (generation_ == fork_generation()) munmap(address_, bytes_);
  }

  std::byte* data() const { return static_cast<std::byte*>(address_); }

 private:
  void* address_;
  size_t bytes_;
  uint32_t generation_ = fork_generation();
};

// One side's place in a ring. Both sides derive where a body lies from the sizes so far.
struct Ring {
  Slot* slots = nullptr;
  std::byte* bodies = nullptr;
  Counter* taken = nullptr;
  uint32_t frames = 0;
  uint32_t bytes = 0;
  uint32_t frames_taken = 0;  // the writer's last look at `taken`
  uint32_t bytes_taken = 0;
  uint32_t peeked_size = 0;
};

class ShmLink final : public Link {
 public:
  ShmLink(int rank, int peer, Geometry geometry, Descriptor socket, int memory_fd)
      : peer_(peer),
        geometry_(geometry),
        socket_(std::move(socket)),
        mapping_(memory_fd, geometry.segment_bytes()) {
    auto* control = reinterpret_cast<Control*>(mapping_.data());
    const size_t side = rank < peer ? 0 : 1;
    own_alarm_ = &control->alarms[side];
    peer_alarm_ = &control->alarms[1 - side];
    for (size_t index = 0; index < 2 * kLaneCount; ++index) {
      Ring& ring = (index % 2 == side ? out_ : in_)[index / 2];
      std::byte* start = mapping_.data() + sizeof(Control) + (index * geometry.ring_bytes());
      ring.slots = reinterpret_cast<Slot*>(start);
      ring.bodies = start + (geometry.slots * sizeof(Slot));
      ring.taken = &control->taken[index];
    }
  }

  size_t max_body() const override { return geometry_.body_bytes / kFramesPerRing; }

  bool can_send(Lane lane, size_t body_size) override {
    Ring& ring = out_[index(lane)];
    if (has_room(ring, body_size)) return true;
    // Acquire: the reader is done with whatever these say it has taken.
    ring.frames_taken = ring.taken->frames.load(std::memory_order_acquire);
    ring.bytes_taken = ring.taken->bytes.load(std::memory_order_acquire);
    return has_room(ring, body_size);
  }

  void send(Lane lane, const Head& head, Bytes body) override {
    Ring& ring = out_[index(lane)];
    Slot& slot = next_slot(ring);
    if (!body.empty()) std::memcpy(body_of(ring, slot, body.size()), body.data(), body.size());
    slot.size = static_cast<uint32_t>(body.size());
    slot.head = head;
    ring.bytes = end_of(ring, body.size());
    // Release: publishes the frame.
    slot.number.store(++ring.frames, std::memory_order_release);
    active_lanes_ |= bit(lane);
  }

  std::optional<Frame> peek(Lane lane) override {
    Ring& ring = in_[index(lane)];
    Slot& slot = next_slot(ring);
    // Acquire: pairs with the store in send.
    if (slot.number.load(std::memory_order_acquire) != ring.frames + 1) return std::nullopt;
    const uint32_t size = ring.peeked_size = slot.size;
    if (size > max_body()) throw oversized_frame(peer_, size, max_body());
    return Frame{slot.head, {body_of(ring, slot, size), size}};
  }

  void pop(Lane lane) override {
    Ring& ring = in_[index(lane)];
    ring.bytes = end_of(ring, ring.peeked_size);
    // Release: the frame has been read before the writer reuses its room.
    ring.taken->bytes.store(ring.bytes, std::memory_order_release);
    ring.taken->frames.store(++ring.frames, std::memory_order_release);
    active_lanes_ |= bit(lane);
  }

  bool flush() override {
    if (active_lanes_ == 0) return false;
    // With the fence in arm: either the peer sees our frames, or we see its alarm.
    full_fence();
    if ((peer_alarm_->lanes.load() & std::exchange(active_lanes_, 0)) != 0) {
      peer_alarm_->lanes.store(0);
      ::send(socket_.get(), "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);  // if full, it rings already
    }
    return false;
  }

  void refresh() override {
    if (ended_) return;
    std::array<char, 64> rings{};
    const ssize_t count = recv(socket_.get(), rings.data(), rings.size(), MSG_DONTWAIT);
    ended_ = count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
  }

  bool ended(Lane /*lane*/) const override { return ended_; }

  void arm(bool collective, std::vector<pollfd>& events) override {
    if (ended_) return;
    own_alarm_->lanes.store(bit(Lane::kMail) | (collective ? bit(Lane::kCollective) : 0));
    full_fence();
    events.push_back({socket_.get(), POLLIN, 0});
  }

 private:
  static size_t index(Lane lane) { return static_cast<size_t>(lane); }
  static uint32_t bit(Lane lane) { return 1U << index(lane); }
  static bool is_inline(size_t size) { return size <= sizeof(Slot::body); }
  static void full_fence() { __sync_synchronize(); }

  Slot& next_slot(const Ring& ring) const {
    return ring.slots[ring.frames & (geometry_.slots - 1)];
  }

  // A body never wraps: it skips what is left of the ring instead.
  uint32_t start_of(const Ring& ring, size_t size) const {
    const uint32_t left = geometry_.body_bytes - (ring.bytes & (geometry_.body_bytes - 1));
    return size <= left ? ring.bytes : ring.bytes + left;
  }

  uint32_t end_of(const Ring& ring, size_t size) const {
    if (is_inline(size)) return ring.bytes;
    return start_of(ring, size) + static_cast<uint32_t>(round_up(size, kCacheLine));
  }

  std::byte* body_of(const Ring& ring, Slot& slot, size_t size) const {
    if (is_inline(size)) return slot.body.data();
    return ring.bodies + (start_of(ring, size) & (geometry_.body_bytes - 1));
  }

  bool has_room(const Ring& ring, size_t size) const {
    return ring.frames - ring.frames_taken < geometry_.slots &&
           end_of(ring, size) - ring.bytes_taken <= geometry_.body_bytes;
  }

  int peer_;
  Geometry geometry_;
  Descriptor socket_;
  Mapping mapping_;
  Alarm* own_alarm_ = nullptr;
  Alarm* peer_alarm_ = nullptr;
  std::array<Ring, kLaneCount> out_;
  std::array<Ring, kLaneCount> in_;
  uint32_t active_lanes_ = 0;
  bool ended_ = false;
};

}  // namespace

size_t shm_segment_bytes(int size) { return Geometry(size).segment_bytes(); }

std::unique_ptr<Link> make_shm_link(int rank, int peer, int size, Descriptor socket,
                                    int memory_fd) {
  struct stat file{};
  checked(fstat(memory_fd, &file), "inspecting shared memory");
  if (std::cmp_not_equal(file.st_size, shm_segment_bytes(size))) {
    throw Failure(Cause::kPeer, "a peer shared memory of the wrong size.", {peer});
  }
  return std::make_unique<ShmLink>(rank, peer, Geometry(size), std::move(socket), memory_fd);
}

}  // namespace pgsdk
