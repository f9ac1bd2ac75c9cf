#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/bootstrap/connection_manager.h"

namespace pgsdk {

// The state of one group's links while they are being opened. Once it is destroyed, the connection
// manager tells peers that the group has closed. Thread-safe.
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
