#include "core/protocol/message_queue.h"

#include "core/common/limits.h"

namespace pgsdk {

MessageQueue::MessageQueue(const Links& links, MessageQueue& older,
                           const std::vector<int>& old_ranks)
    : MessageQueue(links) {
  for (size_t peer = 0; peer < links.size(); ++peer) {
    if (!links[peer]) continue;
    boxes_[peer] = std::move(older.boxes_[old_ranks[peer]]);
    boxes_[peer].announced = 0;
    waiting_ += boxes_[peer].out.size();
  }
}

void MessageQueue::post(int peer, const Head& head, std::string body) {
  catch_up(peer);
  boxes_[peer].out.push_back({head, std::move(body)});
  ++waiting_;
  flush(peer);
}

void MessageQueue::post_to_all(const Head& head, const std::string& body) {
  for (int peer = 0; peer < static_cast<int>(links_.size()); ++peer) {
    if (links_[peer]) post(peer, head, body);
  }
}

void MessageQueue::announce(const Head& head, std::string body) {
  announcements_.push_back({head, std::move(body)});
  flush();
}

void MessageQueue::catch_up(int peer) {
  for (Box& box = boxes_[peer]; box.announced < announcements_.size(); ++waiting_) {
    box.out.push_back(announcements_[box.announced++]);
  }
}

bool MessageQueue::clear_for(int peer, size_t body_size) {
  return boxes_[peer].out.empty() && links_[peer]->can_send(Lane::kMessage, body_size);
}

bool MessageQueue::flush() {
  for (int peer = 0; !announcements_.empty() && peer < static_cast<int>(links_.size()); ++peer) {
    if (links_[peer] && !links_[peer]->dormant()) catch_up(peer);
  }
  bool moved = false;
  for (int peer = 0; waiting_ > 0 && peer < static_cast<int>(links_.size()); ++peer) {
    if (links_[peer]) moved |= flush(peer);
  }
  return moved;
}

bool MessageQueue::flush(int peer) {
  Link& link = *links_[peer];
  std::list<Message>& out = boxes_[peer].out;
  if (link.ended(Lane::kMessage)) {
    waiting_ -= out.size();
    out.clear();
  }
  bool moved = false;
  while (!out.empty()) {
    Message& message = out.front();
    const Bytes rest = std::as_bytes(std::span(message.body)).subspan(message.sent);
    const Bytes part = rest.first(std::min(rest.size(), link.max_body()));
    if (!link.can_send(Lane::kMessage, part.size())) break;
    const bool last = part.size() == rest.size();
    link.send(Lane::kMessage, last ? message.head : head_of(MessageKind::kFragment), part);
    message.sent += part.size();
    moved = true;
    if (last) {
      out.pop_front();
      --waiting_;
    }
  }
  return moved;
}

std::optional<Frame> MessageQueue::peek(int peer) {
  std::vector<std::byte>& fragments = boxes_[peer].fragments;
  while (std::optional<Frame> frame = links_[peer]->peek(Lane::kMessage)) {
    const bool last = frame->head.kind != static_cast<uint32_t>(MessageKind::kFragment);
    if (last && fragments.empty()) return frame;
    if (!last && frame->body.empty()) throw ProtocolError(peer, "an empty fragment");
    const size_t size = fragments.size() + frame->body.size();
    if (size > kMaxMessageBytes) throw oversized_frame(peer, size, kMaxMessageBytes);
    fragments.insert(fragments.end(), frame->body.begin(), frame->body.end());
    if (last) return Frame{frame->head, fragments};
    links_[peer]->pop(Lane::kMessage);
  }
  return std::nullopt;
}

void MessageQueue::pop(int peer) {
  if (!boxes_[peer].fragments.empty()) boxes_[peer].fragments = std::vector<std::byte>();
  links_[peer]->pop(Lane::kMessage);
}

}  // namespace pgsdk
