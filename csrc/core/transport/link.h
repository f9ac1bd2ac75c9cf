#pragma once

#include <memory>

#include "core/transport/transport.h"

namespace pgsdk {

// Opens one link on demand, and says what is known of its peer apart from that link.
class Connector {
 public:
  Connector() = default;
  Connector(const Connector&) = delete;
  Connector& operator=(const Connector&) = delete;
  virtual ~Connector() = default;

  // Starts to connect. The peer may also connect first.
  virtual void connect() = 0;
  // Null until the connection is there. If it never will be, the result is a transport that has
  // ended. `needed` says whether an operation cannot do without this peer.
  virtual std::unique_ptr<Transport> take(int peer, bool needed) = 0;
  // Adds what to poll in order to learn that `take` has a result. `refresh` clears it.
  virtual void arm(std::vector<pollfd>& events) = 0;
  virtual void refresh() = 0;
  // Whether this rank can close without waiting for the transport, which may be null.
  virtual bool may_close(const Transport* transport) = 0;

  // These three are as in `Link`.
  virtual bool peer_is_dead() = 0;
  virtual bool peer_is_late() = 0;
  virtual std::optional<std::string> fate() const = 0;

  bool heard = false;  // Whether a frame has come from the peer.
};

// The data path to one peer. In a large group most pairs of ranks never talk, so a link stays
// dormant until this rank uses it or the peer connects. The methods are those of `Transport`.
class Link {
 public:
  explicit Link(std::unique_ptr<Transport> transport)
      : Link(nullptr, transport->peer, transport->max_body) {
    attach(std::move(transport));
  }
  Link(std::unique_ptr<Connector> connector, int peer, size_t max_body)
      : connector_(std::move(connector)), peer_(peer), max_body_(max_body) {}

  void attach(std::unique_ptr<Transport> transport);
  // Starts to open the link if it is dormant, and says whether it is open.
  bool open() { return transport_ || (wake_up(), has_opened()); }
  // The same for an operation that cannot do without this peer.
  void need() {
    needed_ = true;
    wake_up();
  }
  bool dormant() const { return dormant_; }

  size_t max_body() const { return max_body_; }
  bool can_send(Lane lane, size_t size) { return open() && transport_->can_send(lane, size); }
  void send(Lane lane, const Head& head, Bytes body) { transport_->send(lane, head, body); }
  // Every link is checked for messages all the time, so only the collective lane opens one.
  std::optional<Frame> peek(Lane lane) {
    if (!transport_ && !(lane == Lane::kMessage ? has_opened() : open())) return std::nullopt;
    return transport_->peek(lane);
  }
  void pop(Lane lane) {
    if (connector_) connector_->heard = true;
    transport_->pop(lane);
  }
  bool flush() { return transport_ && transport_->flush(); }
  bool flushed(Lane lane) const { return !transport_ || transport_->flushed(lane); }
  bool ended(Lane lane) const { return transport_ && transport_->ended(lane); }
  void refresh();
  bool finish();
  void arm(bool collective, std::vector<pollfd>& events);

  // Null until the link is open.
  Transport* transport() const { return transport_.get(); }
  // Null too if the peer is on another host.
  SharedMemory* shared_memory() const { return shared_memory_; }
  CoreSharing core_sharing() const {
    if (shared_memory_ != nullptr) return shared_memory_->core_sharing();
    return dormant_ ? CoreSharing::kNone : CoreSharing::kUnknown;
  }
  // Gives the peer's rank after a shrink.
  void renumber(int peer);

  // Once a lane has ended: whether it is certain that the peer has died or left.
  bool peer_is_dead();
  // Whether the peer, when last asked, was alive but had not made the group yet. It asks again.
  bool peer_is_late() { return connector_ && connector_->peer_is_late(); }
  // Why a lane has ended with no goodbye, in words that complete "rank 3 ...".
  std::string fate() const;

 private:
  void wake_up();
  bool has_opened();

  std::unique_ptr<Connector> connector_;
  std::unique_ptr<Transport> transport_;
  SharedMemory* shared_memory_ = nullptr;
  int peer_;
  size_t max_body_;  // It must be known before the link opens.
  bool dormant_ = true;
  bool needed_ = false;
};

// Indexed by rank. This rank's own entry is null.
using Links = std::vector<std::unique_ptr<Link>>;

}  // namespace pgsdk
