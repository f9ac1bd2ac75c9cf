#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/bootstrap/connection_manager.h"

namespace pgsdk {

// One group's use of a connection manager. Its end tells callers that the group has closed.
// Thread-safe.
class GroupConnections {
 public:
  enum class Stage : uint8_t {
    kDormant,
    kOpening,
    kArrived,  // its wires can be taken
    kFailed,
    kOver,    // taken, or given up
    kSealed,  // this rank is closing, and never had the link
  };
  // What a peer's connection manager last said about the group.
  enum class Standing : uint8_t { kUnknown, kAbsent, kPresent, kClosed, kNoListener };

  // `seats` are the members', by rank.
  GroupConnections(std::shared_ptr<ConnectionManager> board, const GroupId& id,
                   std::vector<int> seats);
  GroupConnections(const GroupConnections&) = delete;
  GroupConnections& operator=(const GroupConnections&) = delete;
  ~GroupConnections();

  const std::shared_ptr<ConnectionManager>& board() const { return board_; }
  InitialRank rank() const { return rank_; }
  int size() const { return static_cast<int>(seats_.size()); }
  bool has(InitialRank rank) const { return index_of(rank) < size(); }
  const Contact& contact(InitialRank rank) const {
    return board_->contacts_.at(seats_.at(index_of(rank)));
  }
  bool shares_memory(InitialRank peer) const { return contact(peer).host == contact(rank_).host; }

  Stage stage(InitialRank peer) const { return slots_[index_of(peer)].stage; }
  // Calls the peer at `start`, unless it has called by then. Only the first use counts.
  void open(InitialRank peer, TimePoint start);
  Wires take(InitialRank peer);
  // Refuses the link from now on. False if it is not dormant.
  bool seal(InitialRank peer);
  void give_up(InitialRank peer);
  // Why it has failed.
  std::string trouble(InitialRank peer) const;

  Standing standing(InitialRank peer) const { return slots_[index_of(peer)].standing; }
  bool gone(InitialRank peer) const { return standing(peer) >= Standing::kClosed; }
  // Asks the peer anew. The answer shows in `standing`.
  void probe(InitialRank peer);

  // Readable from when a link arrives or fails, until `hush`.
  int doorbell() const { return doorbell_.get(); }
  void hush();

  // `status` answers requests for this group's state. It runs on a thread of its own.
  void set_status(std::function<std::string()> status);

 private:
  friend class ConnectionManager;

  struct Slot {
    std::atomic<Stage> stage = Stage::kDormant;
    std::atomic<Standing> standing = Standing::kUnknown;
    bool probing = false;
    TimePoint next_probe;
    std::optional<Wires> wires;
    std::string trouble;
  };

  Slot& slot(InitialRank peer) { return slots_[index_of(peer)]; }
  // With the lock held.
  void arrive(InitialRank peer, Wires wires, Standing standing);
  void fail(InitialRank peer, std::string trouble);
  void ring();

  const std::shared_ptr<ConnectionManager> board_;
  const GroupId id_;
  const std::vector<int> seats_;
  const InitialRank rank_;
  const Descriptor doorbell_;
  std::vector<Slot> slots_;
  std::atomic<bool> rung_ = false;
  std::function<std::string()> status_;
};

}  // namespace pgsdk
