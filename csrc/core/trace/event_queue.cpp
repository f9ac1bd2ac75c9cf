#include "core/trace/event_queue.h"

#include <algorithm>
#include <utility>

namespace pgsdk {
namespace {

constexpr Duration kFlushTime = std::chrono::seconds(2);
constexpr Duration kLeastFlushTime = std::chrono::milliseconds(250);
constexpr Duration kFlushInterval = std::chrono::milliseconds(50);

}  // namespace

void EventQueue::subscribe(Before before, bool to_ends) {
  // The old callback is released after the lock is, as that may need the GIL.
  auto other = before ? std::make_shared<const Before>(std::move(before)) : nullptr;
  const std::scoped_lock lock(mutex_);
  before_.swap(other);
  has_before_ = before_ != nullptr;
  wants_ends_ = to_ends;
}

void EventQueue::before(const Record& record) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Before> call = before_;
  lock.unlock();
  if (call) (*call)(record);
}

std::vector<EventQueue::Event> EventQueue::room_for_last_events() {
  std::vector<Event> events;
  events.reserve(2);
  return events;
}

void EventQueue::post(Event event) noexcept {
  const std::scoped_lock lock(mutex_);
  if (event.kind == Event::Kind::kEnded) {
    if (!wants_ends_) return;
    if (events_.size() >= kMaxBacklog) {
      ++missed_;
      return;
    }
  }
  if (event.kind != Event::Kind::kClosed && events_.size() + 2 > events_.capacity()) {
    try {
      events_.reserve(2 * events_.capacity());
    } catch (const std::bad_alloc&) {
      ++missed_;
      return;
    }
  }
  event.missed = std::exchange(missed_, 0);
  events_.push_back(std::move(event));
  ++count_;
  posted_.notify_one();
}

std::vector<EventQueue::Event> EventQueue::take() {
  std::unique_lock lock(mutex_);
  listener_ = std::this_thread::get_id();
  posted_.wait(lock, [&] { return !events_.empty(); });
  std::vector<Event> taken = std::exchange(events_, room_for_last_events());
  taken_ = count_;
  return taken;
}

void EventQueue::finish() {
  const std::scoped_lock lock(mutex_);
  done_ = taken_;
  dealt_with_.notify_all();
}

void EventQueue::flush(TimePoint limit, const std::function<void()>& interrupt) {
  std::unique_lock lock(mutex_);
  if (listener_ == std::this_thread::get_id() || stuck_at_ == done_) return;
  const TimePoint now = Clock::now();
  limit = std::clamp(limit, now + kLeastFlushTime, now + kFlushTime);
  const uint64_t posted = count_;
  while (!dealt_with_.wait_for(lock, kFlushInterval, [&] { return done_ >= posted; })) {
    stuck_at_ = done_;
    if (Clock::now() >= limit) return;
    lock.unlock();
    if (interrupt) interrupt();
    lock.lock();
  }
}

}  // namespace pgsdk
