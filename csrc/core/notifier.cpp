#include "core/notifier.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <utility>

#include "core/text.h"
#include "core/thread.h"

namespace pgsdk {
namespace {

thread_local int current_notifier = -1;

}  // namespace

struct Notifier::Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::shared_ptr<Operation>> operations;
  std::condition_variable backed_up;
  bool stopping = false;
  bool has_guard = false;
  std::atomic<bool> in_callback = false;
};

Notifier::Notifier() = default;

// The caller may hold the GIL that the threads need, so they are left to end by themselves.
Notifier::~Notifier() {
  for (std::thread& thread : stop()) {
    if (thread.joinable()) thread.detach();
  }
}

int Notifier::next_watcher() {
  if (current_notifier < 0) return 0;
  const std::scoped_lock lock(mutex_);
  int index = (current_notifier + 1) % kThreads;
  while (std::cmp_less(index, queues_.size()) && queues_[index] && queues_[index]->in_callback) {
    index = std::max(index + 1, kThreads);
  }
  return index;
}

void Notifier::post(std::shared_ptr<Operation> operation) {
  const int index = std::max(0, operation->watcher);
  const std::scoped_lock lock(mutex_);
  if (std::cmp_greater_equal(index, queues_.size())) queues_.resize(index + 1);
  std::shared_ptr<Queue>& queue = queues_[index];
  if (!queue) {
    queue = std::make_shared<Queue>();
    threads_.push_back(start_thread("pgsdk-notify", [queue, index] { serve(queue, index); }));
  }
  const std::scoped_lock queue_lock(queue->mutex);
  if (operation->watcher >= 0 && (queue->in_callback || !queue->operations.empty())) {
    if (!std::exchange(queue->has_guard, true)) {
      threads_.push_back(start_thread("pgsdk-guard", [queue] { guard(queue); }));
    }
    queue->backed_up.notify_one();
  }
  operation->deadline = Clock::now() + operation->timeout;
  queue->operations.push_back(std::move(operation));
  queue->changed.notify_one();
}

void Notifier::serve(const std::shared_ptr<Queue>& queue, int index) {
  current_notifier = index;
  while (true) {
    std::unique_lock lock(queue->mutex);
    queue->changed.wait(lock, [&] { return queue->stopping || !queue->operations.empty(); });
    if (queue->operations.empty()) return queue->backed_up.notify_one();
    const std::shared_ptr<Operation> operation = std::move(queue->operations.front());
    queue->operations.pop_front();
    queue->in_callback = operation->watcher >= 0;
    lock.unlock();
    if (operation->watcher < 0) continue;
    operation->attachment->notify(operation->failure());
    queue->in_callback = false;
  }
}

// Reporting out of turn would let callbacks issue collectives in another order on each rank. So a
// future that is stuck behind a callback gets an error instead, which may be what frees it.
void Notifier::guard(const std::shared_ptr<Queue>& queue) {
  current_notifier = 0;
  std::unique_lock lock(queue->mutex);
  while (!queue->stopping || !queue->operations.empty()) {
    const auto due = [](const auto& each) { return each->watcher < 0 ? kNever : each->deadline; };
    const auto next = std::ranges::min_element(queue->operations, {}, due);
    if (next == queue->operations.end() || due(*next) == kNever) {
      queue->backed_up.wait(lock);
    } else if (const TimePoint until = due(*next); Clock::now() < until) {
      queue->backed_up.wait_until(lock, until);
    } else {
      std::shared_ptr<Operation> operation = std::move(*next);
      queue->operations.erase(next);
      lock.unlock();
      operation->attachment->notify(std::make_shared<const Failure>(
          Cause::kDeadline, operation->describe() +
                                " has ended, but an earlier future's callback held its future up "
                                "for " +
                                format_seconds(operation->timeout) +
                                ". In a callback, wait for the Work instead."));
      operation.reset();
      lock.lock();
    }
  }
}

std::vector<std::thread> Notifier::stop() {
  const std::scoped_lock lock(mutex_);
  for (const std::shared_ptr<Queue>& queue : std::exchange(queues_, {})) {
    if (!queue) continue;
    const std::scoped_lock queue_lock(queue->mutex);
    queue->stopping = true;
    queue->backed_up.notify_one();
    queue->changed.notify_one();
  }
  return std::exchange(threads_, {});
}

void Notifier::drain() {
  for (std::thread& thread : stop()) {
    // From inside a callback, another callback may be waiting for this very one.
    if (thread.joinable()) current_notifier >= 0 ? thread.detach() : thread.join();
  }
}

}  // namespace pgsdk
