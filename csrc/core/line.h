#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/switchboard.h"

namespace pgsdk {

// One group's use of a switchboard. Its end tells callers that the group has closed. Ranks are
// those that the group was made with. Thread-safe.
class Line {
 public:
  enum class Stage : uint8_t {
    kDormant,
    kOpening,
    kArrived,  // its wires can be taken
    kFailed,
    kOver,    // taken, or given up
    kSealed,  // this rank is closing, and never had the link
  };
  // What a peer's switchboard last said about the group.
  enum class Standing : uint8_t { kUnknown, kAbsent, kPresent, kClosed, kNoListener };

  // `seats` are the members', by rank.
  Line(std::shared_ptr<Switchboard> board, const GroupId& id, std::vector<int> seats);
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;
  ~Line();

  const std::shared_ptr<Switchboard>& board() const { return board_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(seats_.size()); }
  int seat(int rank) const { return seats_.at(rank); }
  const Contact& contact(int rank) const { return board_->contacts_.at(seat(rank)); }
  bool shares_memory(int peer) const { return contact(peer).host == contact(rank_).host; }

  Stage stage(int peer) const { return slots_[peer].stage; }
  // Calls the peer at `start`, unless it has called by then. Only the first use counts.
  void open(int peer, TimePoint start);
  Wires take(int peer);
  // Refuses the link from now on. False if it is not dormant.
  bool seal(int peer);
  void give_up(int peer);
  // Why it has failed.
  std::string trouble(int peer) const;

  Standing standing(int peer) const { return slots_[peer].standing; }
  bool gone(int peer) const { return standing(peer) >= Standing::kClosed; }
  // Asks the peer anew. The answer shows in `standing`.
  void probe(int peer);

  // Readable from when a link arrives or fails, until `hush`.
  int doorbell() const { return doorbell_.get(); }
  void hush();

  // `status` answers requests for this group's state. It runs on a thread of its own.
  void set_status(std::function<std::string()> status);

 private:
  friend class Switchboard;

  struct Slot {
    std::atomic<Stage> stage = Stage::kDormant;
    std::atomic<Standing> standing = Standing::kUnknown;
    bool probing = false;
    TimePoint next_probe;
    std::optional<Wires> wires;
    std::string trouble;
  };

  // With the lock held.
  void arrive(int peer, Wires wires, Standing standing);
  void fail(int peer, std::string trouble);
  void ring();

  const std::shared_ptr<Switchboard> board_;
  const GroupId id_;
  const std::vector<int> seats_;
  const int rank_;
  const Descriptor doorbell_;
  std::vector<Slot> slots_;
  std::atomic<bool> rung_ = false;
  std::function<std::string()> status_;
};

}  // namespace pgsdk
