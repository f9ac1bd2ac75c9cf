#include "core/runtime/communicator.h"

#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include "core/common/thread.h"

namespace pgsdk {
namespace {

using namespace std::chrono_literals;

// While nothing moves, a waiting thread spins, then yields its core, and then sleeps. These times
// are set by `python -m pgsdk bench --ops allreduce`, with as many ranks as cores and with twice
// that.
constexpr Duration kSpinTime = 20us;
constexpr Duration kYieldTime = 500us;
// Where ranks share cores, one yield may last longer than that, while the others take their turns.
// This many use about as much of the thread's own time.
constexpr int kMinYields = 256;
constexpr int kTurnsForAClockReading = 4;
// Helpers cost a wake-up, so a waiting thread works alone for this long.
constexpr Duration kSoloTime = 100us;
// A call is often followed at once by its wait, so the progress thread leaves it alone this long.
constexpr Duration kHandOverTime = 50us;
constexpr Duration kTick = 1ms;
// Looking for deaths costs a system call for each link, so a busy rank of a larger group looks less
// often.
constexpr int kRanksForATick = 2;
constexpr int kMaxTicks = 16;
// Each time that the progress thread wakes, it may take a core from a busy caller: for 45 us on a
// virtual machine. So its sleeps grow to this while it finds nothing to do.
constexpr Duration kLongestSleep = 4ms;
constexpr Duration kTickingTime = 20ms;
constexpr Duration kInterruptInterval = 50ms;
// How soon the progress thread tries again after threads or memory have run out.
constexpr Duration kRetryInterval = 50ms;
// How long `close` waits for its last messages to be read. The wait is short after a failure or
// with no patience left, as a peer may well be frozen then.
constexpr Duration kLingerTime = 5s;
constexpr Duration kShortLingerTime = 100ms;

// Yielding to an unrelated busy process costs a whole time slice, so a thread yields only if a peer
// may need its core.
Duration spin_time(CoreSharing core_sharing) {
  if (core_sharing == CoreSharing::kNone) return kYieldTime;
  return core_sharing == CoreSharing::kUnknown ? kSpinTime : Duration();
}

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

bool take(std::shared_ptr<Operation>& operation, Operations& to) noexcept try {
  to.push_back(std::move(operation));
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

class Counted {
 public:
  explicit Counted(std::atomic<int>& count) : count_(count) { ++count_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --count_; }

 private:
  std::atomic<int>& count_;
};

}  // namespace

// Locks the engine for a caller. Operations that end meanwhile are released after the lock is.
class Communicator::EngineLock {
 public:
  explicit EngineLock(Communicator& owner) : owner_(owner), lock_(owner.mutex_, std::try_to_lock) {
    if (lock_) return;
    const Counted queueing(owner.queueing_);
    lock_.lock();
  }
  EngineLock(const EngineLock&) = delete;
  EngineLock& operator=(const EngineLock&) = delete;

  ~EngineLock() {
    if (!owner_.engine_) return;
    owner_.recorder_.follow(*owner_.engine_);
    // Usually no more than a send and a recv have ended, and those need no allocation.
    Operations& ended = owner_.engine_->ended();
    for (std::shared_ptr<Operation>& slot : few_) {
      if (ended.empty() || ended.back()->watcher >= 0 || owner_.sleepers_ > 0) break;
      slot = std::move(ended.back());
      ended.pop_back();
    }
    if (!ended.empty()) owner_.hand_over_ended(&unwatched_);
    // The progress thread went to sleep on a state that this caller may have changed.
    if (owner_.parked_) owner_.wake_progress();
  }

 private:
  Communicator& owner_;
  std::array<std::shared_ptr<Operation>, 2> few_;
  Operations unwatched_;
  std::unique_lock<std::mutex> lock_;
};

std::shared_ptr<Communicator> Communicator::create(Roster roster, Membership membership,
                                                   const LinkMaker& links, Cores cores,
                                                   Liveness liveness,
                                                   const std::optional<Topology>& topology) {
  // A forked child has neither the threads nor the descriptors, and must touch nothing.
  std::shared_ptr<Communicator> made(new Communicator(roster.group, membership, cores),
                                     [](const Communicator* communicator) {
                                       if (!communicator->in_forked_child()) delete communicator;
                                     });
  const std::scoped_lock lock(made->mutex_);
  made->progress_ = start_thread("pgsdk-progress", [self = made.get()] { self->run_progress(); });
  made->engine_ =
      std::make_unique<Engine>(std::move(roster), membership.rank, links(), liveness, topology);
  return made;
}

Communicator::Communicator(std::string name, Membership membership, Cores cores)
    : name_(std::move(name)),
      memberships_{membership},
      membership_(&memberships_.back()),
      cores_(cores),
      recorder_(membership),
      wakeup_(make_eventfd()),
      check_interval_(kTick * std::clamp(membership.size / kRanksForATick, 1, kMaxTicks)),
      pause_time_(kTick),
      last_call_(Clock::now()) {}

// NOLINTNEXTLINE(bugprone-exception-escape): only a forked child throws, and it never gets here
Communicator::~Communicator() {
  abort("dropped the group");
  shut_down();
}

void Communicator::refuse_child() const {
  refuse("group \"" + name_ +
         "\" belongs to the process that made it, and this is a forked child. "
         "Make a new group here.");
}

void Communicator::configure_recorder(std::string identity, size_t capacity) {
  const EngineLock locked(*this);
  recorder_.configure(std::move(identity), capacity);
}

std::string Communicator::status(size_t records) {
  check_process();
  const Status status = [&] {
    const EngineLock locked(*this);
    return recorder_.status(engine_.get(), records);
  }();
  return to_json(name_, status);
}

EventQueue& Communicator::events() {
  check_process();
  if (EventQueue* active = recorder_.active_events()) return *active;
  const EngineLock locked(*this);
  return recorder_.events();
}

void Communicator::announce(EventQueue& events, const Operation& operation) {
  const Record record = [&] {
    const EngineLock locked(*this);
    return recorder_.draft(operation, Clock::now());
  }();
  events.before(record);
}

// Call it with the lock held.
template <typename Done>
bool Communicator::spin_until(const Done& done, TimePoint now, Duration patience) {
  if (cores_.oversubscribed) return done();
  const TimePoint limit = now + patience;
  for (int turn = 1; !done(); ++turn) {
    if (now >= limit) return false;
    // Reading the clock would double the time of a turn in which nothing moves.
    const bool moved = drive(now);
    if ((moved || turn % kTurnsForAClockReading == 0) && !done()) now = Clock::now();
  }
  return true;
}

void Communicator::submit(const std::shared_ptr<Operation>& operation,
                          const std::shared_ptr<Operation>& second, Duration patience) {
  check_process();
  if (EventQueue* events = recorder_.active_events(); events && events->has_before()) {
    announce(*events, *operation);
    if (second) announce(*events, *second);
  }
  const TimePoint now = Clock::now();
  last_call_.store(now, std::memory_order_relaxed);  // Relaxed: it is only a hint.
  const EngineLock locked(*this);
  if (retired_) throw Failure(*retired_);
  if (closing_) throw closed_group(name_);
  engine_->submit(operation, now);
  recorder_.begin(*operation, now);
  if (second) {
    try {
      engine_->submit(second, now);
    } catch (...) {
      engine_->pin(*operation);
      throw;
    }
    recorder_.begin(*second, now);
  }
  if (spin_until([&] { return operation->done() && (!second || second->done()); }, now, patience)) {
    return;
  }
  engine_->pin(*operation);
  if (second) engine_->pin(*second);
}

bool Communicator::drive(TimePoint now, size_t helpers) {
  engine_->thread_pool().helpers = helpers;
  bool moved = engine_->advance(now);
  if (now >= next_check_) {
    // More messages may be waiting behind those that one check reads.
    const bool had_messages = engine_->check_peers(now);
    next_check_ = had_messages ? now : now + check_interval_;
    moved |= had_messages;
  }
  engine_->thread_pool().helpers = 0;
  recorder_.sample_if_due(*engine_, now);
  return moved;
}

// Operations that the callback executor cannot take for now stay in the engine's list.
void Communicator::hand_over_ended(Operations* unwatched) noexcept {
  Operations& ended = engine_->ended();
  if (ended.empty()) return;
  bool stuck = false;  // Futures must stay in order.
  std::erase_if(ended, [&](std::shared_ptr<Operation>& operation) {
    if (unwatched != nullptr && operation->watcher < 0) return take(operation, *unwatched);
    stuck = stuck || !callbacks_.post(operation);
    return !stuck;
  });
  if (sleepers_ > 0) operations_ended_.notify_all();
}

// Called with the lock held. `inspect` learns here that the program is waiting for the operation.
bool Communicator::has_ended(const Operation& awaited) {
  if (awaited.done()) return true;
  recorder_.note_awaited(awaited);
  return false;
}

// Runs the engine until `done` says so, which is called with the lock held. Returns false if
// `limit` came first.
template <typename Done>
bool Communicator::drive_until(const Done& done, TimePoint limit, const Interrupt& interrupt) {
  std::optional<Counted> driving(std::in_place, drivers_);
  TimePoint now = Clock::now();
  TimePoint last_moved = now;
  int yields = 0;
  // Spare cores are used only for a caller that waits, as they may otherwise be computing.
  const TimePoint solo_until = now + kSoloTime;
  TimePoint next_interrupt = now + kInterruptInterval;
  for (;; now = Clock::now()) {
    if (now >= next_interrupt) {
      driving.reset();  // The interrupt may wait long for the GIL.
      if (interrupt) interrupt();
      driving.emplace(drivers_);
      next_interrupt = now + kInterruptInterval;
    }
    if (queueing_ > 0) sched_yield();
    bool moved = false;
    CoreSharing core_sharing = CoreSharing::kSameCore;
    {
      const EngineLock locked(*this);
      moved = engine_ && !done() && drive(now, now < solo_until ? 0 : cores_.spare);
      if (!engine_ || done()) return true;
      if (!moved && !cores_.oversubscribed) core_sharing = engine_->core_sharing();
    }
    if (now >= limit) return false;
    if (moved) {
      last_moved = Clock::now();
      yields = 0;
    } else if (now - last_moved < spin_time(core_sharing)) {
      relax();
    } else if (now - last_moved < kYieldTime || (cores_.oversubscribed && yields < kMinYields)) {
      ++yields;
      sched_yield();
    } else {
      driving.reset();
      std::unique_lock lock(mutex_);
      if (!parked_) request_progress();
      ++sleepers_;
      operations_ended_.wait_until(lock, std::min(limit, next_interrupt),
                                   [&] { return !engine_ || done(); });
      --sleepers_;
      driving.emplace(drivers_);
    }
  }
}

void Communicator::wait(Operation& operation, std::optional<Duration> timeout,
                        const Interrupt& interrupt) {
  check_process();
  const auto done = [&] { return has_ended(operation); };
  if (drive_until(done, timeout ? Clock::now() + *timeout : kNever, interrupt)) return;
  {
    const EngineLock locked(*this);
    if (engine_) engine_->expire(operation, timeout.value_or(Duration()), Clock::now());
  }
  drive_until(done, kNever, interrupt);
}

bool Communicator::wait_for(const Operation& operation, Duration timeout,
                            const Interrupt& interrupt) {
  check_process();
  return drive_until([&] { return has_ended(operation); }, Clock::now() + timeout, interrupt);
}

bool Communicator::wait_briefly(const Operation& operation) {
  if (cores_.oversubscribed) return false;
  check_process();
  const EngineLock locked(*this);
  return engine_ && spin_until([&] { return operation.done(); }, Clock::now(), kBriefTime);
}

bool Communicator::poll(const Operation& operation) {
  if (operation.done()) return true;
  check_process();
  const EngineLock locked(*this);
  if (engine_) drive(Clock::now());
  return has_ended(operation);
}

bool Communicator::watch(Operation& operation, std::optional<Duration> timeout) {
  if (operation.done()) return false;
  check_process();
  const EngineLock locked(*this);
  if (has_ended(operation)) return false;
  operation.watcher = callbacks_.next_watcher();
  if (timeout && operation.deadline == kNever) {
    operation.timeout = *timeout;
    engine_->start_countdown(operation, Clock::now());
  }
  request_progress();
  return true;
}

void Communicator::withdraw(Transfer& recv, const SharedFailure& failure) {
  check_process();
  const EngineLock locked(*this);
  if (engine_) engine_->withdraw(recv, failure);
}

void Communicator::cancel(Transfer& recv, const SharedFailure& failure) {
  check_process();
  const EngineLock locked(*this);
  if (engine_) engine_->cancel(recv, failure);
}

void Communicator::check_readable(const Array& array) {
  check_process();
  const EngineLock locked(*this);
  if (engine_) engine_->check_readable(array);
}

std::vector<int> Communicator::vote_to_shrink(int minimum, Duration timeout,
                                              const Interrupt& interrupt) {
  check_process();
  const auto vote = std::make_shared<Vote>(membership(), true, false, minimum);
  vote->timeout = timeout;
  const auto shrunk = [&] {
    const EngineLock locked(*this);
    return engine_ && engine_->membership().epoch != vote->epoch;
  };
  if (!shrunk()) {
    try {
      submit(vote);
      wait(*vote, std::nullopt, interrupt);
      if (vote->failure()) throw Failure(*vote->failure());
    } catch (const Failure&) {
      if (!shrunk()) throw;
    } catch (...) {
      const EngineLock locked(*this);
      if (engine_) engine_->expire(*vote, timeout, Clock::now());
      throw;
    }
  }
  const EngineLock locked(*this);
  if (!engine_) throw closed_group(name_);
  if (engine_->membership().epoch == vote->epoch) throw Failure(*engine_->failure());
  if (memberships_.back().epoch != engine_->membership().epoch)
    memberships_.push_back(engine_->membership());
  return engine_->survivors();
}

void Communicator::enter_shrunk() {
  const EngineLock locked(*this);
  membership_ = &memberships_.back();
}

void Communicator::retire(const std::string& how) {
  check_process();
  const EngineLock locked(*this);
  retired_ = std::make_shared<const Failure>(Cause::kAborted,
                                             "group \"" + name_ + "\": this rank " + how + ".");
  // With nothing pending it can leave quietly, and its last sends still arrive.
  if (engine_ && !engine_->drained()) engine_->abort(how);
}

uint64_t Communicator::issued() {
  check_process();
  const EngineLock locked(*this);
  return engine_ ? engine_->issued() : 0;
}

LeavingPeers Communicator::leaving_peers() {
  const EngineLock locked(*this);
  return engine_ ? engine_->leaving_peers() : LeavingPeers();
}

void Communicator::fail(const Failure& failure, uint64_t epoch) {
  const EngineLock locked(*this);
  if (engine_ && engine_->membership().epoch == epoch) engine_->report(failure);
}

std::shared_ptr<RegionPool> Communicator::pool() {
  check_process();
  const EngineLock locked(*this);
  if (closing_) throw closed_group(name_);
  if (!pool_) pool_ = std::make_shared<RegionPool>();
  return pool_;
}

SharedFailure Communicator::failure() {
  check_process();
  const EngineLock locked(*this);
  if (retired_) return retired_;
  if (!engine_) return last_failure_;
  engine_->check_peers(Clock::now());
  return engine_->failure();
}

void Communicator::abort(std::string_view how) {
  check_process();
  const EngineLock locked(*this);
  if (engine_) engine_->abort(how);
}

void Communicator::close(std::optional<Duration> patience, const Interrupt& interrupt) {
  if (in_forked_child()) return;
  const TimePoint due = patience ? Clock::now() + *patience : kNever;
  {
    const EngineLock locked(*this);
    if (!std::exchange(closing_, true)) engine_->leave(Clock::now());
  }
  const auto drained = [&] { return engine_->drained(); };
  const char* const how = "closed the group with work still pending";
  try {
    if (!drive_until(drained, due, interrupt)) abort(how);
    const TimePoint now = Clock::now();
    const TimePoint limit =
        std::clamp(failure() ? now : due, now + kShortLingerTime, now + kLingerTime);
    // Nothing ends meanwhile that would wake a sleeper, so look again at short intervals.
    const auto finished = [&] { return engine_->check_peers(Clock::now()), engine_->finish(); };
    while (!drive_until(finished, Clock::now() + kTick, nullptr) && Clock::now() < limit) {
      if (interrupt) interrupt();
    }
  } catch (...) {
    abort(how);
    shut_down();
    throw;
  }
  shut_down();
  callbacks_.drain(due, interrupt);
  if (EventQueue* events = recorder_.active_events()) events->flush(due, interrupt);
}

void Communicator::shut_down() {
  const std::scoped_lock one_at_a_time(shutdown_mutex_);
  if (!progress_.joinable()) return;
  {
    const EngineLock locked(*this);
    stopping_ = true;
    wake_progress();
  }
  progress_.join();
  Operations ended;  // These are released after the lock is.
  const std::scoped_lock lock(mutex_);
  if (engine_) {
    last_failure_ = engine_->failure();
    ended.swap(engine_->ended());
  }
  engine_.reset();
  recorder_.close();
  wakeup_.reset();
  pool_.reset();
  operations_ended_.notify_all();
}

void Communicator::wake_progress() {
  parked_ = false;
  if (wakeup_) eventfd_write(wakeup_->get(), 1);
}

void Communicator::request_progress() {
  requested_ = true;
  wake_progress();
}

bool Communicator::should_leave_to_callers(TimePoint now) const {
  // Relaxed: it is only a hint.
  const bool just_called = now - last_call_.load(std::memory_order_relaxed) < kHandOverTime;
  return drivers_ > 0 || (just_called && !requested_);
}

void Communicator::sleep_on(std::vector<pollfd>& events, TimePoint until) {
  if (!wakeup_) return;
  pollfd alone{wakeup_->get(), POLLIN, 0};
  if (!events.empty()) events.push_back(alone);
  const std::span<pollfd> all = events.empty() ? std::span(&alone, 1) : events;
  pgsdk::sleep_on(all, until);
  eventfd_t count = 0;
  if (all.back().revents != 0) eventfd_read(wakeup_->get(), &count);
  events.clear();
}

TimePoint Communicator::next_tick(TimePoint now) {
  const Duration pause = std::exchange(pause_time_, std::min(2 * pause_time_, kLongestSleep));
  // All ranks on a shared core pay for each wake-up, so there a larger group has fewer.
  return now + (cores_.oversubscribed ? std::max(pause, check_interval_) : pause);
}

// One step of the progress thread. Returns true if anything moved. Otherwise the thread may sleep
// on `events`.
bool Communicator::make_progress(std::vector<pollfd>& events, TimePoint now, bool& spinning,
                                 TimePoint& until) {
  parked_ = false;
  bool moved = drive(now, sleepers_ > 0 ? cores_.spare : 0);
  if (engine_->idle()) requested_ = false;
  // On a shared core it stays awake only for a caller that waits, and so does not need the core.
  spinning = spinning && !engine_->idle() &&
             (!cores_.oversubscribed ||
              (sleepers_ > 0 && engine_->core_sharing() == CoreSharing::kSameCore));
  // Ticks spare the next call a wake-up, but on a shared core they would take more from others.
  const bool ticking = !cores_.oversubscribed && engine_->idle() &&
                       !engine_->has_messages_to_send() && now - last_call_.load() < kTickingTime;
  if (!moved && !spinning && !ticking) {
    // This check comes first, as it could otherwise consume the wake-up that arming asks for.
    moved = engine_->check_peers(now);
    moved |= engine_->arm(events, now);
    parked_ = !moved;
  }
  events.reserve(events.size() + 1);  // `sleep_on` adds one, and must not fail.
  if (moved || !ticking) pause_time_ = kTick;
  until = ticking ? next_tick(now) : engine_->next_timer(now);
  return moved;
}

void Communicator::run_progress() {
  if (const std::scoped_lock lock(mutex_); !engine_) return;  // The engine could not be made.
  std::vector<pollfd> events;
  TimePoint last_moved;
  int yields = kMinYields;
  while (!stopping_) {
    const TimePoint now = Clock::now();
    if (should_leave_to_callers(now)) {
      sleep_on(events, next_tick(now));
      continue;
    }
    if (queueing_ > 0) sched_yield();
    std::unique_lock lock(mutex_);
    bool moved = false;
    bool spinning = cores_.oversubscribed ? yields < kMinYields : now - last_moved < kSpinTime;
    TimePoint until = now + kRetryInterval;
    try {
      moved = make_progress(events, now, spinning, until);
    } catch (const std::exception&) {
      engine_->fail_on_exception();
      events.clear();
    }
    recorder_.follow(*engine_);
    if (parked_) recorder_.sample(*engine_, now);
    hand_over_ended(nullptr);
    if (!engine_->ended().empty()) until = std::min(until, now + kRetryInterval);
    lock.unlock();
    if (moved) {
      last_moved = Clock::now();
      yields = 0;
    } else if (!spinning) {
      yields = kMinYields;
      sleep_on(events, until);
    } else if (cores_.oversubscribed) {
      ++yields;
      sched_yield();
    }
    events.clear();
  }
}

}  // namespace pgsdk
