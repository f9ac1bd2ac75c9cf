#pragma once

#include <deque>
#include <list>
#include <stdexcept>
#include <vector>

#include "core/bootstrap/handshake.h"

namespace pgsdk {

// A channel could not be opened, or its other end has closed it or broken the protocol.
class ChannelError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An authenticated TCP connection for control messages, each of which follows its length in four
// bytes. Only `flush` blocks. Not thread-safe.
class Channel {
 public:
  // The server's end, after its handshake.
  explicit Channel(Descriptor socket) : socket_(std::move(socket)) {}
  // The client's end. `candidates` are one server's addresses, best first, and the first that
  // accepts a connection is used.
  Channel(std::string key, std::deque<Contact> candidates, Purpose purpose);
  Channel(Channel&&) noexcept = default;
  Channel(const Channel&) = delete;

  // Queues the message, and sends what it can. If the channel is broken, `receive` says so.
  void send(std::string_view message);
  // Waits until the queued messages are sent, but no longer than `until`.
  void flush(TimePoint until);
  // Makes all the progress that it can, and returns the next message once that is whole.
  // Throws ChannelError, or SystemError if this process has run out of something.
  std::optional<std::string> receive(size_t max_bytes);
  // Adds what `receive` waits for to `events`. Returns when to call it even if none of them comes.
  TimePoint arm(std::vector<pollfd>& events) const;
  void close();

  // The candidate that accepted the connection. It is empty until one has.
  const std::string& address() const { return address_; }
  bool authenticated() const { return socket_.has_value(); }

 private:
  struct Attempt {
    std::string address;
    Handshake handshake;
  };

  bool broken() const;
  void connect();
  void try_next_candidate();
  void note_failure(const std::string& error);
  void write_queued();
  bool read_until(size_t bytes);

  uint32_t generation_ = fork_generation();
  std::string key_;
  Request request_;
  std::deque<Contact> untried_;
  std::list<Attempt> attempts_;
  TimePoint next_try_;
  std::string address_;
  std::string errors_;
  std::optional<Descriptor> socket_;
  std::string unsent_;
  std::string received_;
};

}  // namespace pgsdk
