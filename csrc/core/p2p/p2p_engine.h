#pragma once

#include <list>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "core/p2p/match_queue.h"
#include "core/p2p/transfer.h"
#include "core/protocol/message_queue.h"
#include "core/transport/workspace.h"

namespace pgsdk {

// Matches sends with recvs, and carries their bytes as messages. Not thread-safe.
//
// A small send is eager: it goes at once, as long as the receiver has credit for it. Any other send
// is first offered, and its bytes go when a recv has accepted it. So memory stays bounded, and no
// order of tags can block the lane.
//
// A mismatch, or a peer that has left, is thrown as a Failure, which fails the group.
class P2PEngine {
 public:
  using Pointer = std::shared_ptr<Transfer>;

  // Transfers that have ended are appended to `ended`, except for the hops of an `ObjectExchange`.
  P2PEngine(int rank, const Links& links, Workspace& workspace, MessageQueue& messages,
            Operations& ended);

  // Makes the transfer pending, or else throws and changes nothing.
  void add(Pointer transfer);
  // Starts one that was just added. If it must wait for its memory it is held back, and so are
  // those that would overtake it.
  void begin(Transfer& transfer);
  // Copies a pending send's data, so that a later operation may write its tensor even if its recv
  // is slow to come.
  void copy_aside(Transfer& send);
  // Takes a message of one of the kinds from kLayout to kCredit.
  void receive(int peer, const Frame& frame);
  // Accepts the offers that were matched, and sends a chunk to each peer that is owed one. Returns
  // true if anything was sent.
  bool advance();

  // Ends a recv that no send has matched. Returns false if one has.
  bool withdraw(Transfer& recv, const SharedFailure& failure);
  // Keeps the message that `recv` has matched for the next recv, and ends `recv` if it is pending.
  void put_back(Transfer& recv, const SharedFailure& failure);
  void fail_all(const SharedFailure& failure) noexcept;
  // These two say that this rank will issue no more recvs, or that peer no more sends. The hops of
  // an `ObjectExchange` are exempt, as the collectives that were issued still run.
  void leave();
  void peer_is_leaving(int peer);
  // Nothing at all will come from that peer.
  void peer_has_left(int peer);

  const std::vector<Pointer>& pending() const { return pending_; }
  bool holds_any_back() const { return !held_back_.empty(); }

 private:
  struct Layout {
    std::string dtype;
    std::vector<int64_t> shape;
  };
  // A send that is waiting for its recv.
  struct Arrival {
    int peer;
    std::shared_ptr<const Layout> layout;
    std::optional<uint64_t> offer;
    std::vector<std::byte> body;
    Pointer put_back = nullptr;  // If set, this recv has the message or is still getting it.
  };
  // Transfers that could match the same partner share one of these, and start in order.
  using Queue = std::tuple<Operation::Type, int32_t, int>;
  struct Peer {
    Layout layout_sent;
    std::shared_ptr<const Layout> layout_heard;
    size_t credit = 0;    // The room that is left for our eager sends.
    size_t held = 0;      // The room that the peer's eager sends have taken up.
    size_t released = 0;  // How much of that is free again, but not yet given back.
    size_t offers_held = 0;
    uint64_t next_id = 0;
    std::unordered_map<uint64_t, Transfer*> offered;
    std::list<std::pair<uint64_t, Transfer*>> sending;
    std::unordered_map<uint64_t, Transfer*> receiving;
    bool leaving = false;
    // This differs from an ended link, whose unread messages may tell of a failure.
    bool left = false;
  };

  static Queue queue_of(const Transfer& transfer);
  void start(Transfer& transfer);
  bool start_held_back();
  static bool prepare_some(Transfer& transfer);
  void send(Transfer& send);
  void recv(Transfer& recv);
  void arrive(int peer, const Frame& frame, std::optional<uint64_t> offer);
  void check_layout(const Transfer& recv, const Layout& layout) const;
  void match(Transfer& recv, int source, const Layout* layout, std::optional<uint64_t> offer,
             Bytes body);
  void resume(Transfer& recv, const Arrival& arrival);
  void send_accepts();
  bool send_some(Transfer& send, uint64_t id, size_t busy);
  bool send_chunks();
  void receive_chunk(int peer, const Frame& frame);
  Transfer& take_offered(int peer, uint64_t id);
  void check_can_arrive(const Transfer& recv) const;
  void end(Transfer& transfer, SharedFailure failure = nullptr) noexcept;

  int rank_;
  const Links& links_;
  Workspace& workspace_;
  MessageQueue& messages_;
  Operations& ended_;
  size_t window_;
  std::vector<Peer> peers_;
  MatchQueue<Transfer*> recvs_;
  MatchQueue<Arrival> arrivals_;
  std::vector<Pointer> pending_;
  std::map<Queue, std::list<Transfer*>> held_back_;
  std::list<Transfer*> copying_;  // Sends that were offered before they were copied aside.
  // Accepts wait here until `advance`, so that a send which follows its recv is offered first. Two
  // ranks that swap tensors then both expose theirs before either starts to copy.
  std::vector<std::pair<int, uint64_t>> accepts_;
  size_t sending_ = 0;
  size_t peers_leaving_ = 0;
  bool leaving_ = false;
};

}  // namespace pgsdk
