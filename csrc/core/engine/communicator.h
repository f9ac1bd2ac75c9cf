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
#include "core/engine/callback_executor.h"
#include "core/engine/engine.h"
#include "core/memory/region_pool.h"
#include "core/trace/flight_recorder.h"

namespace pgsdk {

// Gives an engine threads and a clock. Thread-safe.
//
// Whoever calls or waits runs the engine, so the fast path has no thread hop. The progress thread
// takes over when nobody does. While calls keep coming it looks in every 1 to 4 ms, since
// waking it would cost more than a small collective; otherwise it sleeps until something arrives.
class Communicator {
 public:
  // Called now and then during a wait, with no lock held. It may throw to end the wait.
  using Interrupt = std::function<void()>;

  using LinkMaker = std::function<Links()>;

  // `crowded` says that this host has more ranks than cores. The links are made last, so that they
  // are still to be had if a thread or a descriptor is lacking.
  static std::shared_ptr<Communicator> create(std::string name, Place place, const LinkMaker& links,
                                              bool crowded, Liveness liveness = {},
                                              const std::vector<int>& hosts = {});
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  // It changes with `enter_shrunk`.
  Place place() const { return *place_.load(); }
  // Throws if the group has failed or is closed. Never waits for a peer.
  void submit(const std::shared_ptr<Operation>& operation);
  // Returns once the operation has ended. Past `timeout`, it is ended as overdue.
  void wait(Operation& operation, std::optional<Duration> timeout, const Interrupt& interrupt);
  // The same, but past `timeout` it returns false and the operation goes on.
  bool wait_for(const Operation& operation, Duration timeout, const Interrupt& interrupt);
  // Waits for a few microseconds at most, which is not worth giving up other locks for, and says
  // whether the operation has ended.
  bool wait_briefly(const Operation& operation);
  // Makes a little progress, and says whether the operation has ended.
  bool poll(const Operation& operation);
  // Has the operation's attachment notified of its end. False if it has ended already. One that
  // counts from its wait gets `timeout` from now.
  bool watch(Operation& operation, std::optional<Duration> timeout = std::nullopt);
  // Starts the threads that a `watch` from this thread needs, so that it cannot fail for them.
  void prepare_to_watch() { callbacks_.next_watcher(); }
  // These three are as in `Engine`.
  void withdraw(Transfer& recv, const SharedFailure& failure);
  void cancel(Transfer& recv, const SharedFailure& failure);
  void check_readable(const Array& array);

  // Agrees to go on with the ranks that call it too, and returns what their ranks were. If it is
  // cut short the vote stands, and until `enter_shrunk` a later call gives the same answer.
  std::vector<int> vote_to_shrink(int minimum, Duration timeout, const Interrupt& interrupt);
  // Takes the rank and size that the vote has given. It may be repeated, and cannot fail.
  void enter_shrunk();

  // How many collectives this membership has been given.
  uint64_t issued();
  Leavers leavers();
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

  void configure_recorder(std::string identity, size_t capacity);
  // Versioned JSON, with up to three times `records` records. By default it is under 64 KiB.
  std::string status(size_t records = 16);
  EventQueue& events();

 private:
  class Turn;

  Communicator(std::string name, Place place, bool crowded);
  ~Communicator();

  void check_process() const {
    if (in_forked_child()) refuse_child();
  }
  [[noreturn]] void refuse_child() const;
  void announce(EventQueue& events, const Operation& operation);
  template <typename Done>
  bool drive_until(const Done& done, TimePoint limit, const Interrupt& interrupt);
  bool drive(TimePoint now);
  void hand_over_ended(Operations* unwatched) noexcept;
  void run_progress();
  bool make_progress(std::vector<pollfd>& events, TimePoint now, bool& spinning, TimePoint& until);
  bool should_stand_back(TimePoint now) const;
  void sleep_on(std::vector<pollfd>& events, TimePoint until);
  void wake_progress();
  void summon_progress();
  void shut_down();

  const std::string name_;
  std::deque<Place> places_;  // each that it has had, so that readers need no lock
  std::atomic<const Place*> place_;
  const bool crowded_;
  const uint32_t generation_ = fork_generation();

  std::mutex mutex_;
  std::condition_variable operations_ended_;
  std::unique_ptr<Engine> engine_;  // null once closed
  FlightRecorder recorder_;
  std::optional<Descriptor> wakeup_;
  std::shared_ptr<RegionPool> pool_;  // made on first use
  SharedFailure last_failure_;
  SharedFailure retired_;
  TimePoint next_patrol_;
  int sleepers_ = 0;
  bool parked_ = false;  // the progress thread sleeps until it is woken
  bool closing_ = false;

  std::atomic<int> queueing_ = 0;  // callers that want the lock for a moment, and go first
  std::atomic<int> drivers_ = 0;   // callers that run the engine as they wait
  std::atomic<TimePoint> last_call_;
  std::atomic<bool> summoned_ = false;  // a caller wants the progress thread to take over now
  std::atomic<bool> stopping_ = false;

  CallbackExecutor callbacks_;
  std::mutex shutdown_mutex_;
  std::thread progress_;
};

}  // namespace pgsdk
