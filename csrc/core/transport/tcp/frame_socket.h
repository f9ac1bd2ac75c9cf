#pragma once

#include <array>
#include <memory>

#include "core/common/descriptor.h"
#include "core/transport/transport.h"

namespace pgsdk {

// Sends and receives frames over one stream socket. It keeps buffers for bodies of up to
// `max_body`, and borrows memory while a larger one is under way. The methods are those of
// `Transport`.
class FrameSocket {
 public:
  // What it needs for a frame beyond the body.
  static constexpr size_t kOverhead = 64;

  FrameSocket(Descriptor socket, size_t max_body, size_t max_bulk);

  bool flushed() const { return unsent_.empty(); }
  bool ended() const { return ended_; }

  void send(const Head& head, Bytes body);
  bool flush();
  void stop_sending();

  std::optional<Frame> peek(int peer);
  void pop();
  void receive_into(uint32_t kind, std::span<std::byte> target) {
    target_kind_ = kind;
    target_ = target;
  }
  void forget_target();
  void arm(bool reading, std::vector<pollfd>& events) const;

 private:
  // It is left uninitialized, so that its pages are touched only when used.
  using Buffer = std::unique_ptr<std::byte[]>;
  struct Header {
    uint64_t body_size;
    Head head;
  };
  static_assert(2 * sizeof(Header) == kOverhead);

  size_t write(const std::array<Bytes, 2>& parts);
  std::byte* front() const { return in_.get() + begin_; }
  size_t buffered() const { return end_ - begin_; }
  Header front_header() const;
  void compact();
  bool divert(const Header& header);
  bool read_diverted(size_t body_size);
  bool read_buffered(size_t frame_size);
  bool note_result(ssize_t count);

  Descriptor socket_;
  size_t capacity_;
  size_t max_bulk_;

  Buffer out_;
  Buffer borrowed_out_;
  Bytes unsent_;
  bool stopped_ = false;

  Buffer in_;
  size_t begin_ = 0;
  size_t end_ = 0;
  uint32_t target_kind_ = 0;
  std::span<std::byte> target_;
  // A diverted body goes to the target or to borrowed memory. Only its header is in the buffer.
  bool diverted_ = false;
  std::byte* body_ = nullptr;
  size_t missing_ = 0;
  Buffer borrowed_in_;
  bool starved_ = false;
  bool ended_ = false;
};

}  // namespace pgsdk
