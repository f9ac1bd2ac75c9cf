#include "core/runtime/callback_executor.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <thread>
#include <utility>

#include "core/common/resources.h"
#include "core/common/text.h"
#include "core/common/thread.h"

namespace pgsdk {
namespace {

// However short its limit, `drain` gives a callback this long from its start.
constexpr Duration kMinCallbackTime = std::chrono::milliseconds(250);
constexpr Duration kDrainInterval = std::chrono::milliseconds(50);

thread_local int current_executor = -1;

}  // namespace

// The operations that one thread reports. A second thread enforces the timeouts of those that wait
// behind a callback.
class CallbackExecutor::Queue : public std::enable_shared_from_this<Queue> {
 public:
  explicit Queue(int index) : index_(index) {}
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  // The last owner may be one of the threads, or hold the GIL that they need.
  ~Queue() {
    for (std::thread* thread : {&server_, &guard_}) {
      if (thread->joinable()) thread->detach();
    }
  }

  bool in_callback() const { return in_callback_; }

  void start_threads(bool guarded) {
    start(server_, "pgsdk-notify", &Queue::serve);
    if (guarded) start(guard_, "pgsdk-guard", &Queue::guard);
  }

  void push(std::shared_ptr<Operation>& operation) {
    const std::scoped_lock lock(mutex_);
    const TimePoint due = operation->watcher < 0 ? kNever : Clock::now() + operation->timeout;
    Entry& entry = entries_.emplace_back(Entry{nullptr, due});
    entry.operation = std::move(operation);
    posted_.notify_one();
    if (due >= guard_due_) return;
    guard_due_ = due;
    changed_.notify_all();
  }

  void stop() {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    posted_.notify_one();
    changed_.notify_all();
  }

  // Call this after `stop`.
  void join(TimePoint limit, const std::function<void()>& interrupt) {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, std::min(time_left(limit), kDrainInterval),
                              [&] { return running_ == 0; })) {
      if (time_left(limit) <= Duration()) return;
      lock.unlock();
      if (interrupt) interrupt();
      lock.lock();
    }
    lock.unlock();
    for (std::thread* thread : {&server_, &guard_}) {
      if (thread->joinable()) thread->join();
    }
  }

 private:
  struct Entry {
    std::shared_ptr<Operation> operation;
    TimePoint due;
  };
  // The callback that a thread is running.
  struct Task {
    TimePoint start = kNever;
    Duration timeout{};
  };

  void start(std::thread& thread, const char* name, void (Queue::*body)()) {
    if (thread.joinable()) return;
    const std::scoped_lock lock(mutex_);
    thread = start_thread(name, [self = shared_from_this(), body] {
      (*self.*body)();
      const std::scoped_lock done(self->mutex_);
      --self->running_;
      self->changed_.notify_all();
    });
    ++running_;
  }

  Duration time_left(TimePoint limit) const {
    TimePoint until = kNever;
    for (const Task& task : {server_task_, guard_task_}) {
      if (task.start == kNever) continue;
      until = std::min(until, std::max(task.start + kMinCallbackTime,
                                       std::min(limit, task.start + task.timeout)));
    }
    return until - Clock::now();
  }

  // Notifies the entry's attachment and lets go of it, with the lock released.
  void report(std::list<Entry>::iterator entry, Task& task, std::unique_lock<std::mutex>& lock,
              bool overdue) {
    std::shared_ptr<Operation> operation = std::move(entry->operation);
    entries_.erase(entry);
    task = {Clock::now(), operation->timeout};
    lock.unlock();
    try {
      if (operation->watcher >= 0) {
        operation->attachment->notify(overdue ? held_up(*operation) : operation->failure());
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has no caller to go to
    }
    operation.reset();
    lock.lock();
    task = {};
  }

  static SharedFailure held_up(const Operation& operation) {
    return std::make_shared<const Failure>(
        Cause::kDeadline, operation.describe() +
                              " has ended, but an earlier future's callback held its future up "
                              "for " +
                              format_seconds(operation.timeout) +
                              " (its timeout). In a callback, wait for the Work instead.");
  }

  void serve() {
    current_executor = index_;
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [&] { return stopping_ || !entries_.empty(); });
      if (entries_.empty()) return;
      in_callback_ = entries_.front().operation->watcher >= 0;
      report(entries_.begin(), server_task_, lock, false);
      in_callback_ = false;
    }
  }

  // Reporting out of order would let callbacks issue collectives in a different order on each rank.
  // So a future that is stuck behind a callback gets an error instead, which may also free that
  // callback.
  void guard() {
    current_executor = 0;
    std::unique_lock lock(mutex_);
    while (!stopping_ || !entries_.empty()) {
      if (const TimePoint now = Clock::now(); now >= guard_due_) {
        const auto overdue = [&](const Entry& entry) { return entry.due <= now; };
        if (const auto first = std::ranges::find_if(entries_, overdue); first != entries_.end()) {
          report(first, guard_task_, lock, true);
          continue;
        }
        guard_due_ = kNever;
        for (const Entry& entry : entries_) guard_due_ = std::min(guard_due_, entry.due);
      }
      guard_due_ == kNever ? changed_.wait(lock) : void(changed_.wait_until(lock, guard_due_));
    }
  }

  const int index_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable changed_;
  std::list<Entry> entries_;
  TimePoint guard_due_ = kNever;  // It may be too early, but is never too late.
  Task server_task_;
  Task guard_task_;
  int running_ = 0;
  bool stopping_ = false;
  std::atomic<bool> in_callback_ = false;
  std::thread server_;
  std::thread guard_;
};

CallbackExecutor::CallbackExecutor() = default;

// The caller may hold the GIL that the threads need, so they are left to end by themselves.
CallbackExecutor::~CallbackExecutor() { stop(); }

CallbackExecutor::Queue& CallbackExecutor::queue_at(int index) {
  if (std::cmp_greater_equal(index, queues_.size())) queues_.resize(index + 1);
  if (!queues_[index]) queues_[index] = std::make_shared<Queue>(index);
  return *queues_[index];
}

int CallbackExecutor::next_watcher() {
  const std::scoped_lock lock(mutex_);
  int index = (current_executor + 1) % kThreads;
  while (current_executor >= 0 && queue_at(index).in_callback()) {
    index = std::max(index + 1, kThreads);
  }
  try {
    queue_at(index).start_threads(true);
  } catch (const SystemError& error) {
    refuse(std::string("a future needs a thread, which failed at ") + error.what() + ".");
  }
  return index;
}

bool CallbackExecutor::post(std::shared_ptr<Operation>& operation) noexcept try {
  const std::scoped_lock lock(mutex_);
  Queue& queue = queue_at(std::max(0, operation->watcher));
  queue.start_threads(false);
  queue.push(operation);
  return true;
} catch (const std::exception&) {
  return false;
}

CallbackExecutor::Queues CallbackExecutor::stop() {
  const std::scoped_lock lock(mutex_);
  for (const std::shared_ptr<Queue>& queue : queues_) {
    if (queue) queue->stop();
  }
  return std::exchange(queues_, {});
}

void CallbackExecutor::drain(TimePoint limit, const std::function<void()>& interrupt) {
  for (const std::shared_ptr<Queue>& queue : stop()) {
    // From inside a callback, another callback may be waiting for this very one.
    if (queue && current_executor < 0) queue->join(limit, interrupt);
  }
}

}  // namespace pgsdk
