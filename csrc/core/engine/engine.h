#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "core/common/roster.h"
#include "core/engine/epoch.h"
#include "core/fault/regroup.h"

namespace pgsdk {

struct Liveness {
  // A peer that has not answered a heartbeat for this long is left out of votes.
  Duration silence = std::chrono::seconds(10);
  // Whether that also fails the pending operations, ahead of their deadlines.
  bool fails_operations = false;
};

// The failure of a group whose `rank` has met an error of its own, such as a lack of memory.
Failure own_fault(int rank, const std::exception& error);

// One rank of a group, as a state machine with no threads and no clock, so that the simulator can
// run the same code as real groups do. It hands operations and messages to the parts of its
// `Epoch`, and keeps their deadlines. Nothing here blocks. Not thread-safe.
//
// There is one error path. The first failure sticks, is sent to every peer, and ends all pending
// operations. After that only votes go on, and a vote to shrink starts a new epoch.
class Engine {
 public:
  // Errors name the group and its members from `roster`. With no topology, there is one host.
  Engine(Roster roster, int rank, Links links, Liveness liveness = {},
         const std::optional<Topology>& topology = std::nullopt);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // Throws the group's failure if it has one, and whatever `MemoryOrder` refuses.
  void submit(const std::shared_ptr<Operation>& operation, TimePoint now);
  // Keeps the memory of a submitted operation from being freed, if it is still pending.
  void pin(Operation& operation);
  // Moves the pending operations on by about a chunk. Returns true if anything moved.
  bool advance(TimePoint now);
  // Reads messages, and looks for deaths and deadlines. It costs system calls, so it is called less
  // often than `advance`.
  bool check_peers(TimePoint now);
  // Treats an operation as overdue. It ends now, or when the diagnosis does.
  void expire(Operation& operation, Duration waited, TimePoint now);
  // Sets an operation's deadline from its timeout, unless it has one.
  void start_countdown(Operation& operation, TimePoint now);
  // Ends a recv that no send has matched. Returns false if one has.
  bool withdraw(Transfer& recv, const SharedFailure& failure);
  // Ends any recv. If it has matched a send, even completely, the next recv gets that message.
  void cancel(Transfer& recv, const SharedFailure& failure);
  // Refuses memory that a pending operation is yet to write.
  void check_readable(const Array& array) { epoch_->memory_order.check_readable(array); }

  // These three fail the group. `how` completes "rank 3 ...".
  void abort(std::string_view how);
  void report(const Failure& failure);
  void fail_on_exception() noexcept;  // Call it from a catch block.

  // Promises that nothing more will be submitted or waited for.
  void leave(TimePoint now);
  // Once idle, says goodbye. Returns true when the links can be destroyed with nothing lost.
  bool finish();

  // It has no threads unless its owner allows some.
  ThreadPool& thread_pool() { return epoch_->workspace.pool; }
  // The operations that have ended, for the caller to take away.
  Operations& ended() { return ended_; }
  const SharedFailure& failure() const { return failure_; }
  Membership membership() const { return epoch_->membership; }
  const Roster& roster() const { return roster_; }
  LeavingPeers leaving_peers() const { return epoch_->peers.leaving(); }
  uint64_t issued() const { return epoch_->collectives.issued(); }
  // The ranks that the members had before the last shrink.
  const std::vector<int>& survivors() const { return survivors_; }
  // The peers that the oldest collective waits for.
  std::vector<int> awaited() const { return epoch_->collectives.awaited(); }
  // The worst case among all peers.
  CoreSharing core_sharing() const;
  bool idle() const { return !epoch_->working() && !epoch_->agreement.active(); }
  // Like `idle`, but it overlooks votes whose callers have given up.
  bool drained() const { return !epoch_->working() && epoch_->agreement.waiting().empty(); }
  // Whether messages wait for room on a link. A small send may have ended while its message does.
  bool has_messages_to_send() const { return !epoch_->messages.empty(); }
  // When `check_peers` must run even if nothing arrives.
  TimePoint next_timer(TimePoint now) const;
  // Lists what to poll. Returns true if something moved meanwhile, so the caller must not sleep.
  bool arm(std::vector<pollfd>& events, TimePoint now);

 private:
  template <typename Action>
  bool guarded(const Action& action);
  Failure named(const Failure& failure) const;
  void fail(const Failure& failure);
  void end_pending(SharedFailure failure) noexcept;

  void start_collective(TimePoint now);
  bool run_collectives(TimePoint now);
  bool run_transfers(TimePoint now);
  bool read_messages(TimePoint now);
  void take_message(int peer, const Frame& frame, TimePoint now);
  void check_link(int peer, TimePoint now);
  void check_timers(TimePoint now);
  void end_overdue(Operation& operation, Duration waited, TimePoint now);

  void submit_vote(const std::shared_ptr<Vote>& vote, TimePoint now);
  bool run_agreement(TimePoint now);
  void shrink_to(const RankSet& members);
  void announce_leaving();

  Roster roster_;
  const Liveness liveness_;
  Links links_;
  Operations ended_;
  std::unique_ptr<Epoch> epoch_;
  LaneDrainer drainer_;
  std::list<ExcludedPeers> excluded_;
  std::vector<int> survivors_;

  SharedFailure failure_;
  SharedFailure voted_out_;
  SharedFailure out_of_memory_;  // It is made ahead, for when not even its message would fit.
  TimePoint earliest_deadline_ = kNever;  // It may be too early, but is never too late.
  bool must_announce_leaving_ = false;
  bool said_goodbye_ = false;
};

}  // namespace pgsdk
