#pragma once

#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/collectives/collective.h"
#include "core/collectives/schedule.h"
#include "core/fault/agreement.h"
#include "core/fault/diagnosis.h"
#include "core/fault/regroup.h"
#include "core/p2p/p2p_engine.h"
#include "core/protocol/message_queue.h"

namespace pgsdk {

struct Liveness {
  // A peer that has not answered a heartbeat for this long is left out of votes.
  Duration silence = std::chrono::seconds(10);
  // Whether that also fails the operations that are pending, ahead of their deadlines.
  bool fails_operations = false;
};

// The peers that are closing the group, each with the number of collectives that it issued.
using Leavers = std::vector<std::pair<int, uint64_t>>;

// The failure of a group whose `rank` has met an error of its own, such as a lack of memory.
Failure own_fault(int rank, const std::exception& error);

// One rank of a group, as a state machine with no threads and no clock of its own, so that the
// simulator runs the very code that real groups do. Nothing here blocks. Not thread-safe.
//
// Collectives run one after another, and transfers beside them. There is one error path: the
// first failure sticks, is sent to every peer, and ends all pending operations. Only votes go
// on then, and a vote to shrink starts the engine afresh with the survivors.
class Engine {
 public:
  // `name` is printable, and starts each error message. `hosts` is as `Topology` takes it.
  Engine(std::string name, int rank, Links links, Liveness liveness = {},
         const std::vector<int>& hosts = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() {
    each_pending([](Operation& operation) { operation.use.reset(); });
  }

  // Throws the group's failure if it has one. An operation whose memory is in use by pending ones
  // waits for them, except that one which would wait for a recv is refused unless it is a recv too.
  void submit(const std::shared_ptr<Operation>& operation, TimePoint now);
  // Moves pending operations on by about a chunk. True if anything moved.
  bool advance(TimePoint now);
  // Reads messages, and looks for deaths and deadlines. Costs system calls, so it is run less
  // often.
  bool patrol(TimePoint now);
  // Treats an operation as overdue. It ends now, or when the diagnosis does.
  void expire(Operation& operation, Duration waited, TimePoint now);
  // Gives an operation that has no deadline one, from its timeout.
  void start_countdown(Operation& operation, TimePoint now);
  // Ends a recv that nothing has matched. False if something has.
  bool withdraw(Transfer& recv, const SharedFailure& failure);
  // Ends any recv. If it has matched a send, even to the end, the next recv gets that message.
  void cancel(Transfer& recv, const SharedFailure& failure);
  // Refuses memory that a pending operation is yet to write.
  void check_readable(const Array& array);
  // `how` completes "rank 3 ...".
  void abort(std::string_view how);
  void report(const Failure& failure);
  // Fails the group with the exception that is being handled.
  void fail_on_exception() noexcept;

  // Promises that nothing more will be submitted, nor waited for.
  void leave(TimePoint now);
  // Once idle: says goodbye. True when the links can be destroyed with nothing lost.
  bool finish();

  // Operations that have ended, for the caller to take away.
  Operations& ended() { return ended_; }
  const SharedFailure& failure() const { return failure_; }
  Place place() const { return place_; }
  Leavers leavers() const;
  uint64_t issued() const { return issued_; }
  // The ranks that the members had before the last shrink.
  const std::vector<int>& survivors() const { return survivors_; }
  // The peers that the oldest collective waits for.
  std::vector<int> awaited() const {
    if (collectives_.empty()) return {};
    const auto& delivery = collectives_.front()->delivery;
    return delivery && only_objects_left_ ? delivery->awaited() : parts_->schedule.awaited();
  }
  // The most that it has with any peer.
  Rivalry rivalry() const;
  bool idle() const { return !working() && !parts_->agreement.active(); }
  // Whether messages wait for room on a link, as those of small sends that have ended may.
  bool has_messages_to_send() const { return !parts_->messages.empty(); }
  // Whether anyone is left to wait. Unlike `idle`, it overlooks votes that were given up.
  bool drained() const { return !working() && parts_->agreement.waiting().empty(); }
  // When `patrol` must run even if nothing arrives.
  TimePoint next_timer(TimePoint now) const;
  // Lists what to sleep on. True if something moved meanwhile, and there is no time for sleep.
  bool arm(std::vector<pollfd>& events, TimePoint now);

 private:
  struct Peer {
    std::optional<uint64_t> last_issued;  // set once it is leaving
    std::optional<uint64_t> asked_about;
    bool said_goodbye = false;
    uint64_t rounds_decided = 0;
    bool gone = false;  // no more of its messages is read
  };
  // A failure that is held back for a moment, as collectives before `sequence` may yet finish.
  // The sequence is UINT64_MAX if no peer has told of it, and it is only suspected.
  struct Looming {
    Failure failure;
    uint64_t sequence;
    TimePoint due;
  };

  // What is made anew for each membership.
  struct Parts {
    Parts(Engine& engine, Topology topology, MessageQueue queue, uint64_t round);

    MessageQueue messages;
    Schedule schedule;
    P2PEngine p2p;
    Heartbeat heartbeat;
    Agreement agreement;
    uint64_t first_round;  // a peer that has decided fewer still writes to the old membership
  };

  bool working() const { return !collectives_.empty() || !parts_->p2p.pending().empty(); }
  void submit_vote(const std::shared_ptr<Vote>& vote, TimePoint now);
  bool advance_agreement(TimePoint now);
  void regroup(const RankSet& members);
  void keep_only(const RankSet& members);
  void check_heartbeats(TimePoint now);
  template <typename Action>
  bool guarded(const Action& action);
  void make_room_to_end();
  void order_after_pending(Operation& operation);
  bool is_clear_of_few_pending(size_t own_accesses);
  void index_pending();
  template <typename Visit>
  void each_pending(const Visit& visit) const {
    for (const auto& collective : collectives_) visit(*collective);
    for (const auto& transfer : parts_->p2p.pending()) {
      if (!Transfer::is_leg(transfer->tag)) visit(*transfer);
    }
  }
  void announce_leaving();
  void start_collective(TimePoint now);
  bool run_collectives(TimePoint now);
  bool run_transfers(TimePoint now);
  bool read_messages(TimePoint now);
  void take_message(int peer, const Frame& frame, TimePoint now);
  void answer_query(int peer, uint64_t sequence);
  void report_call(uint64_t sequence);
  void check_link(int peer, TimePoint now);
  void check_leavers() const;
  void check_timers(TimePoint now);
  void end_overdue(Operation& operation, Duration waited, TimePoint now);
  Diagnosis& inquire(TimePoint now);
  void loom(const Failure& failure, uint64_t sequence, TimePoint now);
  Failure named(const Failure& failure) const;
  void fail(const Failure& failure);
  void end_pending(SharedFailure failure) noexcept;

  std::string name_;
  SharedFailure out_of_memory_;  // made ahead, for when not even its message would fit
  Hazards hazards_;
  Accesses accesses_;  // only to save allocations
  Place place_;
  Links links_;
  Operations ended_;
  Liveness liveness_;
  std::unique_ptr<Parts> parts_;
  LaneSweeper sweeper_;
  std::list<Outcasts> outcasts_;
  std::vector<int> survivors_;
  std::vector<Peer> peers_;

  std::deque<std::shared_ptr<Collective>> collectives_;
  bool only_objects_left_ = false;  // of the oldest collective
  bool delivering_ = false;         // its objects have started
  uint64_t issued_ = 0;
  uint64_t completed_ = 0;
  uint64_t fewest_issued_by_leavers_ = UINT64_MAX;
  TimePoint earliest_deadline_ = kNever;  // may be too early, never too late

  std::optional<Diagnosis> diagnosis_;
  bool queried_ = false;  // by any peer
  std::optional<Looming> looming_;
  SharedFailure failure_;
  SharedFailure voted_out_;
  bool must_announce_leaving_ = false;  // once no transfer is held back
  bool said_goodbye_ = false;
};

}  // namespace pgsdk
