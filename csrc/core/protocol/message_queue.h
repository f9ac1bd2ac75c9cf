#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "core/protocol/message.h"
#include "core/transport/link.h"

namespace pgsdk {

// Sends and receives messages on all links. It keeps them in order while a lane is full, and cuts
// up and rejoins those that are longer than a frame. Not thread-safe.
class MessageQueue {
 public:
  explicit MessageQueue(const Links& links) : links_(links), boxes_(links.size()) {}
  // Each link takes over the messages that `older` holds for the rank at its index in `old_ranks`.
  MessageQueue(const Links& links, MessageQueue& older, const std::vector<int>& old_ranks);

  void post(int peer, const Head& head, std::string body = {});
  void post_to_all(const Head& head, const std::string& body = {});
  // Like `post_to_all`, but it opens no link. A dormant one gets the message if it ever opens.
  void announce(const Head& head, std::string body = {});
  // Whether a frame could go straight to the link, with no message waiting ahead of it.
  bool clear_for(int peer, size_t body_size);
  // Sends what was waiting, as far as the lanes allow. Returns true if anything was sent.
  bool flush();
  bool empty() const { return waiting_ == 0; }

  // The peer's oldest message, valid until pop. Throws ProtocolError.
  std::optional<Frame> peek(int peer);
  void pop(int peer);

 private:
  struct Message {
    Head head;
    std::string body;
    size_t sent = 0;
  };
  struct Box {
    std::list<Message> out;
    std::vector<std::byte> fragments;
    size_t announced = 0;
  };

  void catch_up(int peer);
  bool flush(int peer);

  const Links& links_;
  std::vector<Box> boxes_;
  std::vector<Message> announcements_;
  size_t waiting_ = 0;
};

}  // namespace pgsdk
