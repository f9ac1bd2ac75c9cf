#include "core/bootstrap/lazy_link.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <stdexcept>

#include "core/protocol/message.h"
#include "core/transport/shm/shm_link.h"
#include "core/transport/tcp/tcp_link.h"

namespace pgsdk {
namespace {

using Stage = GroupConnections::Stage;
using PeerState = GroupConnections::PeerState;

bool all_acknowledged(int socket) {
  int bytes = 0;
  return ioctl(socket, SIOCOUTQ, &bytes) == 0 && bytes == 0;
}

class LazyLink final : public Link {
 public:
  LazyLink(std::shared_ptr<GroupConnections> line, InitialRank peer, bool needed)
      : line_(std::move(line)),
        peer_(peer),
        present_rank_(index_of(peer)),
        // It must be known before the link is. Shared memory's is the smaller, so it suits both.
        max_body_((line_->shares_memory(peer) ? shm_max_body : tcp_max_body)(line_->size())),
        needed_(needed),
        dormant_(!needed) {
    if (line_->stage(peer) == Stage::kArrived) connect();
  }
  LazyLink(const LazyLink&) = delete;
  LazyLink& operator=(const LazyLink&) = delete;
  ~LazyLink() override { line_->give_up(peer_); }

  size_t max_body() const override { return max_body_; }

  bool can_send(Lane lane, size_t body_size) override {
    return (real_ || ask()) && real_->can_send(lane, body_size);
  }
  void send(Lane lane, const Head& head, Bytes body) override { real_->send(lane, head, body); }

  std::optional<Frame> peek(Lane lane) override {
    if (real_ || (lane == Lane::kMessage ? look() : ask())) return real_->peek(lane);
    if (lane != Lane::kMessage || farewells_.empty()) return std::nullopt;
    return Frame{farewells_.back(), {}};
  }

  void pop(Lane lane) override {
    heard_ = true;
    real_ ? real_->pop(lane) : farewells_.pop_back();
  }

  std::byte* reusable_body(Lane lane) override { return real_->reusable_body(lane); }
  void send_back(Lane lane, const Head& head) override { real_->send_back(lane, head); }
  bool lend(Lane lane, const Head& head, Bytes body, const Region* region) override {
    return (real_ || ask()) && real_->lend(lane, head, body, region);
  }
  size_t unread(Lane lane) const override { return real_ ? real_->unread(lane) : 0; }
  std::byte* room_for(Lane lane, size_t size) override { return real_->room_for(lane, size); }
  void fetch(Lane lane, size_t offset, std::span<std::byte> out) override {
    real_->fetch(lane, offset, out);
  }
  void aim(Lane lane, uint32_t kind, std::span<std::byte> target) override {
    if (real_) real_->aim(lane, kind, target);
  }
  void recall() override {
    if (real_) real_->recall();
  }
  bool recalled(Lane lane) const override { return real_ && real_->recalled(lane); }
  bool flush() override { return real_ && real_->flush(); }
  bool flushed(Lane lane) const override { return !real_ || real_->flushed(lane); }
  Rivalry rivalry() const override {
    return real_ ? real_->rivalry() : dormant_ ? Rivalry::kNone : Rivalry::kUnknown;
  }

  void refresh() override {
    line_->clear_event();
    if (real_) real_->refresh();
  }
  bool ended(Lane lane) const override { return real_ ? real_->ended(lane) : failed_; }

  bool peer_is_dead() override {
    if (real_ && real_->peer_is_dead()) return true;
    line_->probe(peer_);
    return line_->gone(peer_);
  }

  bool finish() override {
    // A link that has just arrived cannot be sealed, as it is owed the last messages.
    if (!real_) return failed_ || line_->seal(peer_);
    // A late peer reads nothing yet, but its kernel keeps what it has got.
    const bool kept = tcp_messages_ >= 0 && peer_is_late() && real_->flushed(Lane::kMessage) &&
                      all_acknowledged(tcp_messages_);
    return kept || real_->finish();
  }

  void arm(bool collective, std::vector<pollfd>& events) override {
    if (real_) return real_->arm(collective, events);
    const int doorbell = line_->event_fd();
    if (failed_ || std::ranges::find(events, doorbell, &pollfd::fd) != events.end()) return;
    events.push_back({doorbell, POLLIN, 0});
  }

  void renumber(int peer) override {
    present_rank_ = peer;
    if (real_) real_->renumber(peer);
  }

  bool dormant() const override { return dormant_; }

  void need() override {
    needed_ = true;
    wake_up();
  }

  bool peer_is_late() override {
    was_late_ |= line_->peer_state(peer_) == PeerState::kAbsent;
    if (heard_ || !was_late_ || line_->peer_state(peer_) == PeerState::kPresent) return false;
    line_->probe(peer_);
    return line_->peer_state(peer_) == PeerState::kAbsent;
  }

  std::string fate() const override {
    if (!trouble_.empty()) return trouble_;
    const PeerState standing = line_->peer_state(peer_);
    if (real_ && (heard_ || (!was_late_ && standing != PeerState::kAbsent))) return Link::fate();
    std::string unlinked = "closed the group before a link to it was open.";
    if (!real_ && standing == PeerState::kClosed) return unlinked;
    return "died, or " + unlinked + " Its own log should say which.";
  }

 private:
  void wake_up() {
    if (std::exchange(dormant_, false)) line_->open(peer_, Clock::now());
  }

  bool ask() {
    wake_up();
    return look();
  }

  // Whether the link has opened by now.
  bool look() {
    const Stage stage = line_->stage(peer_);
    if (stage == Stage::kFailed && !failed_) fail();
    if (stage != Stage::kArrived) return false;
    try {
      connect();
    } catch (const std::exception& error) {
      give_reason(describe_exception(error));
      return false;
    }
    // A link only wakes a sleeper for what has been asked of it in vain.
    real_->peek(Lane::kCollective);
    real_->peek(Lane::kMessage);
    return true;
  }

  void connect() {
    dormant_ = false;
    auto [shared, first, second] = line_->take(peer_);
    if (!shared) tcp_messages_ = second.get();
    const auto no_fork = hold_off_fork();
    real_ = shared
                ? make_shm_link(present_rank_, line_->rank() < peer_, line_->size(),
                                std::move(first), second.get())
                : make_tcp_link(present_rank_, line_->size(), std::move(first), std::move(second));
  }

  void fail() {
    if (!line_->gone(peer_)) return give_reason(line_->error(peer_));
    failed_ = true;
    // If it has died, or has left too early, its partners know, and will tell.
    if (!needed_)
      farewells_ = {head_of(MessageKind::kGoodbye), head_of(MessageKind::kLeaving, UINT64_MAX)};
  }

  void give_reason(const std::string& reason) {
    const Contact& contact = line_->contact(peer_);
    // Each reason that comes of a limit names it, and then no address is to blame.
    const bool limited = reason.find("ulimit") != std::string::npos;
    trouble_ =
        "cannot be linked to, at port " + std::to_string(contact.port) + " of " + contact.address +
        ": " + reason + "." +
        (limited ? "" : " If that is the wrong address, set PGSDK_INTERFACE or PGSDK_HOST there.");
    failed_ = true;
  }

  std::shared_ptr<GroupConnections> line_;
  std::unique_ptr<Link> real_;
  int tcp_messages_ = -1;  // the real link owns it
  InitialRank peer_;
  int present_rank_;
  size_t max_body_;
  bool needed_;
  bool dormant_;
  bool failed_ = false;
  bool heard_ = false;
  bool was_late_ = false;
  std::vector<Head> farewells_;  // stand in for those of a peer that left before the link opened
  std::string trouble_;
};

}  // namespace

Links make_lazy_links(const std::shared_ptr<GroupConnections>& line,
                      const std::vector<int>& partners) {
  Links links(line->size());
  for (int peer = 0; peer < line->size(); ++peer) {
    const bool needed = std::ranges::find(partners, peer) != partners.end();
    const auto initial = static_cast<InitialRank>(peer);
    if (initial != line->rank()) links[peer] = std::make_unique<LazyLink>(line, initial, needed);
  }
  return links;
}

}  // namespace pgsdk
