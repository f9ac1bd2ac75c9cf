#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "core/common/descriptor.h"
#include "core/engine/engine.h"
#include "core/memory/region_pool.h"
#include "core/runtime/callback_executor.h"
#include "core/trace/flight_recorder.h"

namespace pgsdk {

// What a rank may use of its host's cores.
struct Cores {
  bool oversubscribed = false;  // The host has more ranks than cores.
  size_t spare = 0;             // How many more than one it has to itself.
};

// Runs an engine with real threads and a real clock. Thread-safe.
//
// Whoever calls or waits runs the engine, so the fast path stays on one thread. The progress thread
// takes over when nobody does. While calls keep coming it wakes by itself every 1 to 4 ms, because
// waking it would cost more than a small collective. Otherwise it sleeps until something arrives.
class Communicator {
 public:
  // Called now and then during a wait, with no lock held. It may throw to end the wait.
  using Interrupt = std::function<void()>;

  // A wait of this length is too short to release the GIL for.
  static constexpr Duration kBriefTime = std::chrono::microseconds(4);

  using LinkMaker = std::function<Links()>;

  // The links are made last, so that they are not used up if a thread or a descriptor is lacking.
  static std::shared_ptr<Communicator> create(
      Roster roster, Membership membership, const LinkMaker& links, Cores cores,
      Liveness liveness = {}, const std::optional<Topology>& topology = std::nullopt);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // The present membership, which `enter_shrunk` replaces in one step.
  Membership membership() const { return *membership_.load(); }
  // Throws if the group has failed or is closed. It submits `second` too, unless that is null. It
  // then waits for both as `wait_briefly` does, but for `patience`. Those that end by then are
  // spared the cost of pinning their memory, so the caller must keep that in place meanwhile.
  void submit(const std::shared_ptr<Operation>& operation,
              const std::shared_ptr<Operation>& second = nullptr, Duration patience = {});
  // Returns once the operation has ended. Past `timeout`, it is ended as overdue.
  void wait(Operation& operation, std::optional<Duration> timeout, const Interrupt& interrupt);
  // The same, but past `timeout` it returns false and the operation goes on.
  bool wait_for(const Operation& operation, Duration timeout, const Interrupt& interrupt);
  // Waits for `kBriefTime` at most. Returns whether the operation has ended.
  bool wait_briefly(const Operation& operation);
  // Makes a little progress, and says whether the operation has ended.
  bool poll(const Operation& operation);
  // Has the operation's attachment notified of its end. Returns false if it has ended already. If
  // the operation's timeout counts from its wait, it gets `timeout` from now.
  bool watch(Operation& operation, std::optional<Duration> timeout = std::nullopt);
  // Starts the threads that `watch` would need on this thread, so that it cannot fail for lack of
  // them.
  void prepare_to_watch() { callbacks_.next_watcher(); }
  // These three are as in `Engine`.
  void withdraw(Transfer& recv, const SharedFailure& failure);
  void cancel(Transfer& recv, const SharedFailure& failure);
  void check_readable(const Array& array);

  // Agrees on a new membership with the ranks that call this too, and returns their old ranks. If
  // the call is cut short, the vote still counts. Until `enter_shrunk`, a later call gives the same
  // answer.
  std::vector<int> vote_to_shrink(int minimum, Duration timeout, const Interrupt& interrupt);
  // Takes the rank and size that the vote has given. It may be repeated, and cannot fail.
  void enter_shrunk();

  // How many collectives have been issued in this membership.
  uint64_t issued();
  LeavingPeers leaving_peers();
  // Memory that peers on this host read without a copy. Throws once closed.
  std::shared_ptr<RegionPool> pool();

  SharedFailure failure();
  // Fails the membership of that epoch, for a cause that the engine cannot see.
  void fail(const Failure& failure, uint64_t epoch);
  // `how` completes "rank 3 ...".
  void abort(std::string_view how);
  // Refuses all later operations, as the group has a new communicator. Pending ones are aborted.
  void retire(const std::string& how);
  // Lets pending operations end, aborting them after `patience`, and frees everything. Callbacks
  // get what is left of that time.
  void close(std::optional<Duration> patience, const Interrupt& interrupt);
  bool in_forked_child() const { return generation_ != fork_generation(); }
  // Refuses a call in a forked child.
  void check_process() const {
    if (in_forked_child()) refuse_child();
  }

  void configure_recorder(std::string identity, size_t capacity);
  // Versioned JSON, with up to three times `records` records. By default it is under 64 KiB.
  std::string status(size_t records = 16);
  EventQueue& events();

 private:
  class EngineLock;

  Communicator(std::string name, Membership membership, Cores cores);
  ~Communicator();

  [[noreturn]] void refuse_child() const;
  void announce(EventQueue& events, const Operation& operation);
  bool has_ended(const Operation& awaited);
  template <typename Done>
  bool drive_until(const Done& done, TimePoint limit, const Interrupt& interrupt);
  template <typename Done>
  bool spin_until(const Done& done, TimePoint now, Duration patience);
  bool drive(TimePoint now, size_t helpers = 0);
  void hand_over_ended(Operations* unwatched) noexcept;
  void run_progress();
  bool make_progress(std::vector<pollfd>& events, TimePoint now, bool& spinning, TimePoint& until);
  bool should_leave_to_callers(TimePoint now) const;
  TimePoint next_tick(TimePoint now);
  void sleep_on(std::vector<pollfd>& events, TimePoint until);
  void wake_progress();
  void request_progress();
  void shut_down();

  const std::string name_;
  std::deque<Membership> memberships_;  // Old ones are kept, so that readers need no lock.
  std::atomic<const Membership*> membership_;
  const Cores cores_;
  const uint32_t generation_ = fork_generation();

  std::mutex mutex_;
  std::condition_variable operations_ended_;
  std::unique_ptr<Engine> engine_;  // Null once closed.
  FlightRecorder recorder_;
  std::optional<Descriptor> wakeup_;
  std::shared_ptr<RegionPool> pool_;  // Made on first use.
  SharedFailure last_failure_;
  SharedFailure retired_;
  const Duration check_interval_;
  TimePoint next_check_;
  int sleepers_ = 0;
  bool parked_ = false;  // The progress thread sleeps until it is woken.
  bool closing_ = false;

  Duration pause_time_;  // Only the progress thread uses it.

  std::atomic<int> queueing_ = 0;  // Callers that want the lock only briefly, and so go first.
  std::atomic<int> drivers_ = 0;   // Callers that run the engine as they wait.
  std::atomic<TimePoint> last_call_;
  std::atomic<bool> requested_ = false;  // A caller wants the progress thread to take over now.
  std::atomic<bool> stopping_ = false;

  CallbackExecutor callbacks_;
  std::mutex shutdown_mutex_;
  std::thread progress_;
};

}  // namespace pgsdk
