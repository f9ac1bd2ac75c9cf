#include "core/transport/tcp/frame_socket.h"

#include <sys/socket.h>

#include <bit>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/common/limits.h"

namespace pgsdk {
namespace {

static_assert(std::endian::native == std::endian::little, "frames are little-endian");

// How much is read before a frame's size is known. What belongs to the next frame may be moved.
constexpr size_t kBlindRead = 32 * kKiB;

bool would_block() { return errno == EAGAIN || errno == EINTR; }

std::unique_ptr<std::byte[]> new_buffer(size_t bytes) {
  return std::make_unique_for_overwrite<std::byte[]>(bytes);
}

msghdr message_of(std::array<iovec, 2>& vectors) {
  msghdr message{};
  message.msg_iov = vectors.data();
  message.msg_iovlen = vectors.size();
  return message;
}

}  // namespace

FrameSocket::FrameSocket(Descriptor socket, size_t max_body, size_t max_bulk)
    : socket_(std::move(socket)),
      capacity_(max_body + kOverhead),
      max_bulk_(max_bulk),
      out_(new_buffer(capacity_)),
      in_(new_buffer(capacity_)) {}

// Writes from the caller's memory, and keeps only what the kernel would not take.
void FrameSocket::send(const Head& head, Bytes body) {
  const Header header{body.size(), head};
  // This comes first, as a lack of memory must not leave half a frame in the stream.
  if (const size_t size = sizeof(header) + body.size(); size > capacity_) {
    borrowed_out_ = new_buffer(size);
  }
  std::byte* const kept = borrowed_out_ ? borrowed_out_.get() : out_.get();
  std::byte* end = kept;
  const std::array<Bytes, 2> parts = {std::as_bytes(std::span(&header, 1)), body};
  size_t written = write(parts);
  for (const Bytes part : parts) {
    const size_t done = std::min(written, part.size());
    written -= done;
    end = std::ranges::copy(part.subspan(done), end).out;
  }
  unsent_ = {kept, end};
  if (flushed()) borrowed_out_.reset();
}

bool FrameSocket::flush() {
  if (flushed()) return false;
  const size_t written = write({unsent_, Bytes{}});
  unsent_ = unsent_.subspan(written);
  if (flushed()) borrowed_out_.reset();
  return written > 0;
}

void FrameSocket::stop_sending() {
  if (!std::exchange(stopped_, true)) shutdown(socket_.get(), SHUT_WR);
}

size_t FrameSocket::write(const std::array<Bytes, 2>& parts) {
  std::array<iovec, 2> vectors{};
  for (size_t i = 0; i < parts.size(); ++i) {
    vectors[i] = {const_cast<std::byte*>(parts[i].data()), parts[i].size()};
  }
  const msghdr message = message_of(vectors);
  const ssize_t count = sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (count >= 0) return count;
  // Bytes for a peer that is gone are dropped. Reading finds out why it left.
  return would_block() ? 0 : parts[0].size() + parts[1].size();
}

std::optional<Frame> FrameSocket::peek(int peer) {
  starved_ = true;
  while (buffered() < sizeof(Header)) {
    if (!read_buffered(sizeof(Header))) return std::nullopt;
  }
  const Header header = front_header();
  if (header.body_size > max_bulk_) throw oversized_frame(peer, header.body_size, max_bulk_);
  const size_t frame_size = sizeof(Header) + header.body_size;
  while (!diverted_ && buffered() < frame_size && !divert(header)) {
    if (!read_buffered(frame_size)) return std::nullopt;
  }
  if (diverted_ && body_ == nullptr) body_ = (borrowed_in_ = new_buffer(header.body_size)).get();
  while (missing_ > 0) {
    if (!read_diverted(header.body_size)) return std::nullopt;
  }
  starved_ = false;
  return Frame{header.head, {diverted_ ? body_ : front() + sizeof(Header), header.body_size}};
}

void FrameSocket::pop() {
  begin_ += sizeof(Header) + (std::exchange(diverted_, false) ? 0 : front_header().body_size);
  if (begin_ == end_) begin_ = end_ = 0;
  borrowed_in_.reset();
  forget_target();
}

// The rest of a body that was on its way to the target is still read, but is worthless.
void FrameSocket::forget_target() {
  target_ = {};
  body_ = borrowed_in_.get();
}

void FrameSocket::arm(bool reading, std::vector<pollfd>& events) const {
  // It polls for reading only after a failed peek. Unread bytes would otherwise wake it for ever.
  reading = reading && !ended_ && starved_;
  const auto wanted = static_cast<int16_t>((reading ? POLLIN : 0) | (flushed() ? 0 : POLLOUT));
  if (wanted != 0) events.push_back({socket_.get(), wanted, 0});
}

FrameSocket::Header FrameSocket::front_header() const {
  Header header{};
  std::memcpy(&header, front(), sizeof(header));
  return header;
}

void FrameSocket::compact() {
  std::memmove(in_.get(), front(), buffered());
  end_ -= std::exchange(begin_, 0);
}

// Diverts the body of a frame that has partly arrived, if it suits the target or is too large for
// the buffer.
bool FrameSocket::divert(const Header& header) {
  if (header.head.kind == target_kind_ && header.body_size <= target_.size()) {
    body_ = target_.data();
  } else if (header.body_size + kOverhead > capacity_) {
    body_ = (borrowed_in_ = new_buffer(header.body_size)).get();
  } else {
    return false;
  }
  const size_t arrived = buffered() - sizeof(Header);
  std::memcpy(body_, front() + sizeof(Header), arrived);
  missing_ = header.body_size - arrived;
  end_ -= arrived;
  compact();
  return diverted_ = true;
}

// It also reads the next frame's header.
bool FrameSocket::read_diverted(size_t body_size) {
  if (ended_) return false;
  std::array<iovec, 2> vectors = {
      {{body_ + (body_size - missing_), missing_}, {in_.get() + end_, sizeof(Header)}}};
  msghdr message = message_of(vectors);
  const ssize_t count = recvmsg(socket_.get(), &message, MSG_DONTWAIT);
  if (!note_result(count)) return false;
  const size_t of_body = std::min<size_t>(count, missing_);
  missing_ -= of_body;
  end_ += count - of_body;
  return true;
}

bool FrameSocket::read_buffered(size_t frame_size) {
  if (ended_) return false;
  const size_t wanted = std::min(capacity_, std::max(kBlindRead, frame_size + sizeof(Header)));
  if (begin_ + wanted > capacity_) compact();
  const ssize_t count = recv(socket_.get(), in_.get() + end_, wanted - buffered(), MSG_DONTWAIT);
  if (count > 0) end_ += count;
  return note_result(count);
}

bool FrameSocket::note_result(ssize_t count) {
  ended_ = count == 0 || (count < 0 && !would_block());
  return count > 0;
}

}  // namespace pgsdk
