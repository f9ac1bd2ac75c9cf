#include "core/transport/tcp/tcp_transport.h"

#include <sys/socket.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/common/failure.h"
#include "core/common/limits.h"

namespace pgsdk {
namespace {

static_assert(std::endian::native == std::endian::little, "frames are little-endian");

struct WireHeader {
  uint64_t body_size;
  Head head;
};

// How much is read before a frame's size is known. What belongs to the next frame may be moved.
constexpr size_t kBlindRead = 32 * kKiB;

bool would_block() { return errno == EAGAIN || errno == EINTR; }

// Room for one frame. It is left uninitialized, so that its pages are touched only when used.
struct FrameBuffer {
  explicit FrameBuffer(size_t capacity)
      : bytes(std::make_unique_for_overwrite<std::byte[]>(capacity)), capacity(capacity) {}

  std::byte* front() const { return bytes.get() + begin; }
  size_t size() const { return end - begin; }
  void drop(size_t count) {
    begin += count;
    if (begin == end) begin = end = 0;
  }

  std::unique_ptr<std::byte[]> bytes;
  size_t capacity;
  size_t begin = 0;
  size_t end = 0;
};

// Sends and receives frames over one socket.
class FrameSocket {
 public:
  FrameSocket(Descriptor socket, size_t max_body)
      : socket_(std::move(socket)),
        in_(max_body + (2 * sizeof(WireHeader))),
        out_(max_body + sizeof(WireHeader)),
        max_body_(max_body) {}

  bool flushed() const { return out_.size() == 0; }
  bool ended() const { return ended_; }

  // Writes from the caller's memory, and keeps only what the kernel would not take.
  void send(const Head& head, Bytes body) {
    const WireHeader header{body.size(), head};
    const std::array<Bytes, 2> parts = {std::as_bytes(std::span(&header, 1)), body};
    size_t written = write(parts);
    for (const Bytes part : parts) {
      const size_t done = std::min(written, part.size());
      written -= done;
      if (done == part.size()) continue;
      std::memcpy(out_.bytes.get() + out_.end, part.data() + done, part.size() - done);
      out_.end += part.size() - done;
    }
  }

  bool flush() {
    if (flushed()) return false;
    const size_t written = write({Bytes{out_.front(), out_.size()}, Bytes{}});
    out_.drop(written);
    return written > 0;
  }

  std::optional<Frame> peek(int peer) {
    starved_ = true;
    while (in_.size() < frame_size()) {
      if (!read()) return std::nullopt;
    }
    starved_ = false;
    const WireHeader front = header();
    if (front.body_size > max_body_) throw oversized_frame(peer, front.body_size, max_body_);
    return Frame{
        front.head,
        {diverted_ != nullptr ? diverted_ : in_.front() + sizeof(WireHeader), front.body_size}};
  }

  void pop() {
    in_.drop(frame_size());
    forget_target();
  }

  void receive_into(uint32_t kind, std::span<std::byte> target) {
    target_kind_ = kind;
    target_ = target;
  }

  void forget_target() {
    target_ = {};
    diverted_ = nullptr;
  }

  void stop_sending() {
    if (!std::exchange(stopped_, true)) shutdown(socket_.get(), SHUT_WR);
  }

  void arm(bool reading, std::vector<pollfd>& events) const {
    // It polls for reading only after a failed peek. Unread bytes would otherwise wake it for ever.
    reading = reading && !ended_ && starved_;
    const auto wanted = static_cast<int16_t>((reading ? POLLIN : 0) | (flushed() ? 0 : POLLOUT));
    if (wanted != 0) events.push_back({socket_.get(), wanted, 0});
  }

 private:
  WireHeader header() const {
    WireHeader front{};
    std::memcpy(&front, in_.front(), sizeof(front));
    return front;
  }

  // The size of the oldest frame, as far as it is known. A frame that is too large ends with its
  // header.
  size_t frame_size() const {
    if (in_.size() < sizeof(WireHeader)) return sizeof(WireHeader);
    const uint64_t body_size = header().body_size;
    return sizeof(WireHeader) + (body_size <= max_body_ ? body_size : 0);
  }

  size_t write(const std::array<Bytes, 2>& parts) {
    std::array<iovec, 2> vectors{};
    for (size_t i = 0; i < parts.size(); ++i) {
      vectors[i] = {const_cast<std::byte*>(parts[i].data()), parts[i].size()};
    }
    msghdr message{};
    message.msg_iov = vectors.data();
    message.msg_iovlen = vectors.size();
    const ssize_t count = sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count >= 0) return count;
    // Bytes for a peer that is gone are dropped. Reading finds out why it left.
    return would_block() ? 0 : parts[0].size() + parts[1].size();
  }

  // Whether the rest of the body goes straight to the target. If so, the buffer still counts those
  // bytes, and keeps a gap for them.
  bool divert() {
    if (diverted_ != nullptr) return true;
    if (target_.empty() || in_.size() < sizeof(WireHeader)) return false;
    if (header().head.kind != target_kind_ || header().body_size > target_.size()) return false;
    diverted_ = target_.data();
    std::memcpy(diverted_, in_.front() + sizeof(WireHeader), in_.size() - sizeof(WireHeader));
    return true;
  }

  // It also reads the next frame's header.
  ssize_t read_diverted() {
    std::array<iovec, 2> vectors = {{
        {diverted_ + (in_.size() - sizeof(WireHeader)), frame_size() - in_.size()},
        {in_.front() + frame_size(), sizeof(WireHeader)},
    }};
    msghdr message{};
    message.msg_iov = vectors.data();
    message.msg_iovlen = vectors.size();
    return recvmsg(socket_.get(), &message, MSG_DONTWAIT);
  }

  bool read() {
    if (ended_) return false;
    const size_t wanted =
        std::min(in_.capacity, std::max(kBlindRead, frame_size() + sizeof(WireHeader)));
    if (in_.begin + wanted > in_.capacity) {
      std::memmove(in_.bytes.get(), in_.front(), in_.size());
      in_.end -= std::exchange(in_.begin, 0);
    }
    const ssize_t count = divert() ? read_diverted()
                                   : recv(socket_.get(), in_.bytes.get() + in_.end,
                                          wanted - in_.size(), MSG_DONTWAIT);
    if (count > 0) in_.end += count;
    ended_ = count == 0 || (count < 0 && !would_block());
    return count > 0;
  }

  Descriptor socket_;
  FrameBuffer in_;
  FrameBuffer out_;
  size_t max_body_;
  uint32_t target_kind_ = 0;
  std::span<std::byte> target_;
  std::byte* diverted_ = nullptr;
  bool starved_ = false;
  bool ended_ = false;
  bool stopped_ = false;
};

class TcpTransport final : public Transport {
 public:
  TcpTransport(int peer, size_t max_body, Descriptor collective, Descriptor messages)
      : Transport(peer, max_body),
        collective_(std::move(collective), max_body),
        messages_(std::move(messages), max_body) {}

  bool can_send(Lane lane, size_t /*body_size*/) override { return flushed(lane); }
  void send(Lane lane, const Head& head, Bytes body) override { of(lane).send(head, body); }
  std::optional<Frame> peek(Lane lane) override { return of(lane).peek(peer); }
  void receive_into(Lane lane, uint32_t kind, std::span<std::byte> target) override {
    of(lane).receive_into(kind, target);
  }
  void revoke() override {
    collective_.forget_target();
    messages_.forget_target();
  }
  void pop(Lane lane) override { of(lane).pop(); }
  bool flushed(Lane lane) const override { return of(lane).flushed(); }
  bool ended(Lane lane) const override { return of(lane).ended(); }
  // A connection can break with both ends alive.
  bool peer_is_dead() override { return false; }

  bool flush() override {
    if (messages_.ended()) messages_.stop_sending();  // The peer's `finish` waits for this answer.
    const bool moved = collective_.flush();
    return messages_.flush() || moved;
  }

  // Closing a socket that still receives messages would reset it, and lose what is under way.
  bool finish() override {
    if (messages_.flushed()) messages_.stop_sending();
    return messages_.ended();
  }

  void arm(bool collective, std::vector<pollfd>& events) override {
    collective_.arm(collective, events);
    messages_.arm(true, events);
  }

 private:
  FrameSocket& of(Lane lane) { return lane == Lane::kMessage ? messages_ : collective_; }
  const FrameSocket& of(Lane lane) const {
    return lane == Lane::kMessage ? messages_ : collective_;
  }

  FrameSocket collective_;
  FrameSocket messages_;
};

}  // namespace

size_t tcp_max_body(int size) {
  const size_t room = (share_per_peer(kLinkBudget, size) / 4) - (2 * sizeof(WireHeader));
  return std::min(kMaxChunk, round_down(room, kCacheLine));
}

std::unique_ptr<Transport> make_tcp_transport(int peer, int size, Descriptor collective,
                                              Descriptor messages) {
  return std::make_unique<TcpTransport>(peer, tcp_max_body(size), std::move(collective),
                                        std::move(messages));
}

}  // namespace pgsdk
