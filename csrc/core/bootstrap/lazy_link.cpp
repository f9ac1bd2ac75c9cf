#include "core/bootstrap/lazy_link.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <stdexcept>

#include "core/protocol/message.h"
#include "core/transport/shm/shm_transport.h"
#include "core/transport/tcp/tcp_transport.h"

namespace pgsdk {
namespace {

using Stage = GroupConnections::Stage;
using PeerState = GroupConnections::PeerState;

bool all_acknowledged(int socket) {
  int bytes = 0;
  return ioctl(socket, SIOCOUTQ, &bytes) == 0 && bytes == 0;
}

// Stands in for a connection that will never open. It delivers the given messages, last first.
class EndedTransport final : public Transport {
 public:
  EndedTransport(int peer, std::vector<Head> messages)
      : Transport(peer, 0), messages_(std::move(messages)) {}

  bool can_send(Lane /*lane*/, size_t /*body_size*/) override { return false; }
  void send(Lane /*lane*/, const Head& /*head*/, Bytes /*body*/) override {}
  std::optional<Frame> peek(Lane lane) override {
    if (lane != Lane::kMessage || messages_.empty()) return std::nullopt;
    return Frame{messages_.back(), {}};
  }
  void pop(Lane /*lane*/) override { messages_.pop_back(); }
  bool flush() override { return false; }
  bool ended(Lane /*lane*/) const override { return true; }
  bool peer_is_dead() override { return false; }

 private:
  std::vector<Head> messages_;
};

class PeerConnector final : public Connector {
 public:
  PeerConnector(std::shared_ptr<GroupConnections> connections, InitialRank peer)
      : connections_(std::move(connections)), peer_(peer) {}
  PeerConnector(const PeerConnector&) = delete;
  PeerConnector& operator=(const PeerConnector&) = delete;
  ~PeerConnector() override { connections_->give_up(peer_); }

  void connect() override { connections_->open(peer_, Clock::now()); }

  std::unique_ptr<Transport> take(int peer, bool needed) override {
    const Stage stage = connections_->stage(peer_);
    if (stage == Stage::kArrived) {
      try {
        return make_transport(peer);
      } catch (const std::exception& error) {
        return unreachable(peer, describe_exception(error));
      }
    }
    if (stage != Stage::kFailed) return nullptr;
    if (!connections_->gone(peer_)) return unreachable(peer, connections_->error(peer_));
    // If a peer that is not needed has died or left too early, its own partners will say so.
    // Until then it counts as having closed the group in good order.
    std::vector<Head> goodbye;
    if (!needed) {
      goodbye = {head_of(MessageKind::kGoodbye), head_of(MessageKind::kLeaving, UINT64_MAX)};
    }
    return std::make_unique<EndedTransport>(peer, std::move(goodbye));
  }

  std::unique_ptr<Transport> make_transport(int peer) {
    auto [shared, all] = connections_->take(peer_);
    std::vector<int> messages;
    for (auto index = static_cast<size_t>(Lane::kMessage); !shared && index < all.size();
         index += kLaneCount) {
      messages.push_back(all[index].get());
    }
    std::unique_ptr<Transport> transport =
        shared ? make_shm_transport(peer, connections_->rank() < peer_, connections_->size(),
                                    std::move(all[0]), all[1].get())
               : make_tcp_transport(peer, connections_->size(), std::move(all));
    tcp_messages_ = std::move(messages);
    opened_ = true;
    return transport;
  }

  void arm(std::vector<pollfd>& events) override {
    const int event_fd = connections_->event_fd();
    if (std::ranges::find(events, event_fd, &pollfd::fd) != events.end()) return;
    events.push_back({event_fd, POLLIN, 0});
  }

  void refresh() override { connections_->clear_event(); }

  bool may_close(const Transport* transport) override {
    // A connection that has just arrived cannot be refused, as it is owed the last messages.
    if (transport == nullptr) return connections_->seal(peer_);
    // A late peer reads nothing yet, but its kernel keeps what it has received.
    return !tcp_messages_.empty() && peer_is_late() && transport->flushed(Lane::kMessage) &&
           std::ranges::all_of(tcp_messages_, all_acknowledged);
  }

  bool peer_is_dead() override {
    connections_->probe(peer_);
    return connections_->gone(peer_);
  }

  bool peer_is_late() override {
    was_late_ |= connections_->peer_state(peer_) == PeerState::kAbsent;
    if (heard || !was_late_ || connections_->peer_state(peer_) == PeerState::kPresent) return false;
    connections_->probe(peer_);
    return connections_->peer_state(peer_) == PeerState::kAbsent;
  }

  std::optional<std::string> fate() const override {
    if (!error_.empty()) return error_;
    const PeerState state = connections_->peer_state(peer_);
    if (opened_ && (heard || (!was_late_ && state != PeerState::kAbsent))) return std::nullopt;
    std::string unlinked = "closed the group before a link to it was open.";
    if (!opened_ && state == PeerState::kClosed) return unlinked;
    return "died, or " + unlinked + " Its own log should say which.";
  }

 private:
  std::unique_ptr<Transport> unreachable(int peer, const std::string& reason) {
    const Contact& contact = connections_->contact(peer_);
    // A reason that comes of a limit names that limit, and then no address is to blame.
    const bool limited = reason.find("ulimit") != std::string::npos;
    error_ =
        "cannot be linked to, at port " + std::to_string(contact.port) + " of " + contact.address +
        ": " + reason + "." +
        (limited ? "" : " If that is the wrong address, set PGSDK_INTERFACE or PGSDK_HOST there.");
    return std::make_unique<EndedTransport>(peer, std::vector<Head>());
  }

  std::shared_ptr<GroupConnections> connections_;
  InitialRank peer_;
  std::vector<int> tcp_messages_;  // The transport owns these sockets.
  bool opened_ = false;
  bool was_late_ = false;
  std::string error_;
};

}  // namespace

Links make_lazy_links(const std::shared_ptr<GroupConnections>& connections,
                      const std::vector<int>& partners) {
  Links links(connections->size());
  for (int peer = 0; peer < connections->size(); ++peer) {
    const auto initial = static_cast<InitialRank>(peer);
    if (initial == connections->rank()) continue;
    auto connector = std::make_unique<PeerConnector>(connections, initial);
    // If this throws, the call that makes the group fails, which is better than a later failure.
    std::unique_ptr<Transport> transport;
    if (connections->stage(initial) == Stage::kArrived) transport = connector->make_transport(peer);
    // Shared memory's frames are the smaller, so they also suit a link that falls back to TCP.
    const size_t max_body =
        (connections->shares_memory(initial) ? shm_max_body : tcp_max_body)(connections->size());
    links[peer] = std::make_unique<Link>(std::move(connector), peer, max_body);
    if (transport) links[peer]->attach(std::move(transport));
    if (std::ranges::find(partners, peer) != partners.end()) links[peer]->need();
  }
  return links;
}

}  // namespace pgsdk
