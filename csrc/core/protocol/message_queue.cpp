#include "core/protocol/message_queue.h"

#include "core/common/limits.h"

namespace pgsdk {

Mailbox::Mailbox(const Links& links, Mailbox& older, const std::vector<int>& old_ranks)
    : Mailbox(links) {
  for (size_t peer = 0; peer < links.size(); ++peer) {
    if (!links[peer]) continue;
    boxes_[peer] = std::move(older.boxes_[old_ranks[peer]]);
    boxes_[peer].announced = 0;
    waiting_ += boxes_[peer].out.size();
  }
}

void Mailbox::post(int peer, const Head& head, std::string body) {
  catch_up(peer);
  boxes_[peer].out.push_back({head, std::move(body)});
  ++waiting_;
  flush(peer);
}

void Mailbox::post_to_all(const Head& head, const std::string& body) {
  for (int peer = 0; peer < static_cast<int>(links_.size()); ++peer) {
    if (links_[peer]) post(peer, head, body);
  }
}

void Mailbox::announce(const Head& head, std::string body) {
  announcements_.push_back({head, std::move(body)});
  flush();
}

void Mailbox::catch_up(int peer) {
  for (Box& box = boxes_[peer]; box.announced < announcements_.size(); ++waiting_) {
    box.out.push_back(announcements_[box.announced++]);
  }
}

bool Mailbox::clear_for(int peer, size_t body_size) {
  return boxes_[peer].out.empty() && links_[peer]->can_send(Lane::kMail, body_size);
}

bool Mailbox::flush() {
  for (int peer = 0; !announcements_.empty() && peer < static_cast<int>(links_.size()); ++peer) {
    if (links_[peer] && !links_[peer]->dormant()) catch_up(peer);
  }
  bool moved = false;
  for (int peer = 0; waiting_ > 0 && peer < static_cast<int>(links_.size()); ++peer) {
    if (links_[peer]) moved |= flush(peer);
  }
  return moved;
}

bool Mailbox::flush(int peer) {
  Link& link = *links_[peer];
  std::list<Letter>& out = boxes_[peer].out;
  if (link.ended(Lane::kMail)) {
    waiting_ -= out.size();
    out.clear();
  }
  bool moved = false;
  while (!out.empty()) {
    Letter& letter = out.front();
    const Bytes rest = std::as_bytes(std::span(letter.body)).subspan(letter.sent);
    const Bytes part = rest.first(std::min(rest.size(), link.max_body()));
    if (!link.can_send(Lane::kMail, part.size())) break;
    const bool last = part.size() == rest.size();
    link.send(Lane::kMail, last ? letter.head : head_of(Mail::kFragment), part);
    letter.sent += part.size();
    moved = true;
    if (last) {
      out.pop_front();
      --waiting_;
    }
  }
  return moved;
}

std::optional<Frame> Mailbox::peek(int peer) {
  std::vector<std::byte>& fragments = boxes_[peer].fragments;
  while (std::optional<Frame> frame = links_[peer]->peek(Lane::kMail)) {
    const bool last = frame->head.kind != static_cast<uint32_t>(Mail::kFragment);
    if (last && fragments.empty()) return frame;
    if (!last && frame->body.empty()) throw ProtocolError(peer, "an empty fragment");
    const size_t size = fragments.size() + frame->body.size();
    if (size > kMaxLetterBytes) throw oversized_frame(peer, size, kMaxLetterBytes);
    fragments.insert(fragments.end(), frame->body.begin(), frame->body.end());
    if (last) return Frame{frame->head, fragments};
    links_[peer]->pop(Lane::kMail);
  }
  return std::nullopt;
}

void Mailbox::pop(int peer) {
  if (!boxes_[peer].fragments.empty()) boxes_[peer].fragments = std::vector<std::byte>();
  links_[peer]->pop(Lane::kMail);
}

}  // namespace pgsdk
