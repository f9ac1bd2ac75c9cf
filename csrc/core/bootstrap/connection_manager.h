// A rank's listening sockets, and the thread that serves them. It opens the links of a root group
// and of all its subgroups, answers probes and requests for status, and accepts channels.
//
// Whichever rank needs a link connects to the other. If both do so at once, the higher rank's
// connection is kept. A link for a subgroup that this rank has not made yet is accepted all the
// same, and parked until it is.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "core/bootstrap/channel.h"
#include "core/bootstrap/dial.h"

namespace pgsdk {

class GroupConnections;

// Thread-safe. It listens for as long as it has an owner, and each of its groups is one. It starts
// to answer with its first group or `accept_channels`. Until then, clients wait in the backlog.
class ConnectionManager {
 public:
  // Past this many parked links, clients are told to try again later.
  static constexpr size_t kMaxParked = 128;
  // How many closed groups are remembered. An older one looks as if it were not made yet.
  static constexpr size_t kMaxRemembered = 4096;

  // Listens on a free port of the `addresses`, and on a Unix socket that is named after `name`.
  static std::shared_ptr<ConnectionManager> create(std::string name,
                                                   const std::vector<std::string>& addresses);
  ConnectionManager(const ConnectionManager&) = delete;
  ConnectionManager& operator=(const ConnectionManager&) = delete;

  int port() const { return port_of(tcp_listeners_.front()); }

  // Accepts channels from clients that know `key`, of whom `expected` may connect at once. Returns
  // a descriptor that is readable while `take_channels` has news, and open until `refuse_channels`.
  int accept_channels(std::string key, size_t expected);
  // Throws SystemError if a channel was turned away for lack of descriptors.
  std::list<Channel> take_channels();
  // Also closes the channels that were not taken.
  void refuse_channels();

  // `stacks` answers requests for the program's stacks. It runs on a thread of its own.
  void set_stacks(std::function<std::string()> stacks);

  // Called once, before any group is made. `contacts` are the root group's, and all know `key`.
  void set_members(std::string key, std::vector<Contact> contacts, int own_rank);

 private:
  friend class GroupConnections;

  // A client that has no answer yet.
  struct Incoming {
    Handshake handshake;
    TimePoint due;
    int shortage = 0;  // The errno, if it was accepted only by closing the spare descriptor.
  };
  using IncomingList = std::list<Incoming>;
  // Only one link and one probe are dialled to a peer at a time. That bounds the connections that
  // members make, so a server never drops one of them to make room.
  using DialSlot = std::pair<const Contact*, bool>;
  struct Outgoing {
    Outgoing(GroupConnections& group, InitialRank peer, Request request, size_t memory_bytes,
             TimePoint start);
    DialSlot slot() const { return {&dial.server(), dial.wants_link()}; }

    GroupConnections& group;
    InitialRank peer;
    Dial dial;
  };

  ConnectionManager(std::string name, const std::vector<std::string>& addresses);
  ~ConnectionManager();

  bool forked() const { return generation_ != fork_generation(); }
  void run();

  // The rest are called with the lock held.
  void start();
  void wake() const;
  void add(GroupConnections& group);
  void remove(GroupConnections& group);
  void dial(GroupConnections& group, InitialRank peer, Purpose purpose, TimePoint start);
  void cancel_link(const GroupConnections& group, InitialRank peer);
  void serve_ready(const std::set<int>& ready, TimePoint now);
  TimePoint arm(std::vector<pollfd>& events, TimePoint now);

  // The client's side.
  std::set<DialSlot> busy_slots() const;
  void advance_dials(const std::set<int>& ready, TimePoint now);
  static bool conclude(Outgoing& outgoing, Dial::State state, TimePoint now);

  // The server's side.
  void accept_from(const Descriptor& listener, TimePoint now);
  void restore_spare();
  IncomingList::iterator advance(IncomingList::iterator incoming);
  bool serve(Incoming& incoming);
  bool serve_link(Incoming& incoming);
  bool gather_connections(Handshake& handshake);
  void refuse_link(Handshake& handshake, int shortage);
  Answer answer_probe(const GroupId& id) const;
  Answer answer_link(const Request& request) const;
  void keep_link(const Request& request, Answer answer, LinkDescriptors descriptors);
  void keep_channel(Incoming& incoming);
  void report(Handshake& handshake);

  const std::string name_;
  const std::vector<Descriptor> tcp_listeners_;
  const Descriptor unix_listener_;
  const Descriptor wakeup_;
  const uint32_t generation_ = fork_generation();
  // Each thread that sends a status holds a copy, so the use count tells how many there are.
  const std::shared_ptr<char> reporters_ = std::make_shared<char>();
  // These two do not change once a group is made.
  std::vector<Contact> contacts_;
  int own_rank_ = 0;

  std::mutex mutex_;
  std::string key_;
  size_t expected_clients_ = 0;
  std::function<std::string()> stacks_;
  std::map<GroupId, GroupConnections*> groups_;
  std::map<std::pair<GroupId, InitialRank>, LinkDescriptors> parked_;
  std::set<GroupId> closed_;
  std::deque<GroupId> closed_in_order_;
  IncomingList incoming_;  // The oldest is first.
  std::list<Outgoing> outgoing_;
  std::optional<Descriptor> channel_event_;  // It is there while channels are accepted.
  std::list<Channel> channels_;
  int channel_shortage_ = 0;
  // Closed when no descriptor is left, so that a client can be accepted and told of that.
  std::optional<Descriptor> spare_;
  TimePoint accept_paused_until_;
  bool stopping_ = false;
  std::thread thread_;
};

// The state of one group's links while they are being opened. Once it is destroyed, the connection
// manager tells peers that the group has closed. It shares the manager's lock. Thread-safe.
class GroupConnections {
 public:
  enum class Stage : uint8_t {
    kDormant,  // Nobody has asked for the link.
    kOpening,
    kArrived,  // It can be taken.
    kFailed,
    kOver,    // It was taken, or given up.
    kSealed,  // This rank is closing the group, and never had the link.
  };
  // What a peer's connection manager last said about the group.
  enum class PeerState : uint8_t { kUnknown, kAbsent, kPresent, kClosed, kNoListener };

  // `root_ranks` holds each member's rank in the root group.
  GroupConnections(std::shared_ptr<ConnectionManager> manager, const GroupId& id,
                   std::vector<int> root_ranks);
  GroupConnections(const GroupConnections&) = delete;
  GroupConnections& operator=(const GroupConnections&) = delete;
  ~GroupConnections();

  const std::shared_ptr<ConnectionManager>& manager() const { return manager_; }
  InitialRank rank() const { return rank_; }
  int size() const { return static_cast<int>(root_ranks_.size()); }
  bool has(InitialRank rank) const { return index_of(rank) < size(); }
  const Contact& contact(InitialRank rank) const {
    return manager_->contacts_.at(root_ranks_.at(index_of(rank)));
  }
  bool shares_memory(InitialRank peer) const { return contact(peer).host == contact(rank_).host; }

  Stage stage(InitialRank peer) const { return slots_[index_of(peer)].stage; }
  // Connects to the peer at `start`, unless the peer has connected by then. Only the first call
  // for a peer has any effect.
  void open(InitialRank peer, TimePoint start);
  LinkDescriptors take(InitialRank peer);
  // Refuses the link from now on. Returns false if it is not dormant.
  bool seal(InitialRank peer);
  void give_up(InitialRank peer);
  // Why the link has failed.
  std::string error(InitialRank peer) const;

  PeerState peer_state(InitialRank peer) const { return slots_[index_of(peer)].peer_state; }
  bool gone(InitialRank peer) const { return peer_state(peer) >= PeerState::kClosed; }
  // Asks the peer about the group again. The answer will show in `peer_state`.
  void probe(InitialRank peer);

  // Readable from when a link arrives or fails, until `clear_event`.
  int event_fd() const { return event_.get(); }
  void clear_event();

  // `status` answers requests for this group's state. It runs on a thread of its own.
  void set_status(std::function<std::string()> status);

 private:
  friend class ConnectionManager;

  struct Slot {
    std::atomic<Stage> stage = Stage::kDormant;
    std::atomic<PeerState> peer_state = PeerState::kUnknown;
    bool probing = false;
    TimePoint next_probe;
    std::optional<LinkDescriptors> descriptors;
    std::string error;
  };

  Slot& slot(InitialRank peer) { return slots_[index_of(peer)]; }
  // These are called with the manager's lock held.
  void arrive(InitialRank peer, LinkDescriptors descriptors, PeerState peer_state);
  void fail(InitialRank peer, std::string error);
  void signal_event();

  const std::shared_ptr<ConnectionManager> manager_;
  const GroupId id_;
  const std::vector<int> root_ranks_;
  const InitialRank rank_;
  const Descriptor event_;
  std::vector<Slot> slots_;
  std::atomic<bool> signalled_ = false;
  std::function<std::string()> status_;
};

}  // namespace pgsdk
