#include "core/transport/link.h"

#include <utility>

namespace pgsdk {

void Link::attach(std::unique_ptr<Transport> transport) {
  transport_ = std::move(transport);
  shared_memory_ = transport_->shared_memory();
  dormant_ = false;
}

void Link::wake_up() {
  if (std::exchange(dormant_, false)) connector_->connect();
}

bool Link::has_opened() {
  std::unique_ptr<Transport> transport = connector_->take(peer_, needed_);
  if (!transport) return false;
  attach(std::move(transport));
  // A transport wakes a sleeping thread only for a lane that was peeked at in vain.
  transport_->peek(Lane::kCollective);
  transport_->peek(Lane::kMessage);
  return true;
}

void Link::refresh() {
  if (connector_) connector_->refresh();
  if (transport_) transport_->refresh();
}

bool Link::finish() {
  return (connector_ && connector_->may_close(transport_.get())) ||
         (transport_ && transport_->finish());
}

void Link::arm(bool collective, std::vector<pollfd>& events) {
  transport_ ? transport_->arm(collective, events) : connector_->arm(events);
}

void Link::renumber(int peer) {
  peer_ = peer;
  if (transport_) transport_->peer = peer;
}

bool Link::peer_is_dead() {
  return (transport_ && transport_->peer_is_dead()) || (connector_ && connector_->peer_is_dead());
}

std::string Link::fate() const {
  const std::optional<std::string> known = connector_ ? connector_->fate() : std::nullopt;
  return known.value_or("died, or its connection broke. Its own log should say which.");
}

}  // namespace pgsdk
