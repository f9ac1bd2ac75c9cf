#include "core/tap.h"

#include <utility>

namespace pgsdk {
namespace {

constexpr Duration kFlushTime = std::chrono::seconds(2);

}  // namespace

void Tap::subscribe(Before before, bool to_ends) {
  // The old one is let go of after the lock, as that may need the GIL.
  auto other = before ? std::make_shared<const Before>(std::move(before)) : nullptr;
  const std::scoped_lock lock(mutex_);
  before_.swap(other);
  has_before_ = before_ != nullptr;
  wants_ends_ = to_ends;
}

void Tap::before(const Record& record) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Before> call = before_;
  lock.unlock();
  if (call) (*call)(record);
}

void Tap::post(Event event) {
  const std::scoped_lock lock(mutex_);
  if (event.kind == Event::Kind::kEnded) {
    if (!wants_ends_) return;
    if (events_.size() >= kMaxBacklog) {
      ++missed_;
      return;
    }
  }
  event.missed = std::exchange(missed_, 0);
  events_.push_back(std::move(event));
  ++count_;
  posted_.notify_one();
}

std::vector<Tap::Event> Tap::take() {
  std::unique_lock lock(mutex_);
  listener_ = std::this_thread::get_id();
  posted_.wait(lock, [&] { return !events_.empty(); });
  taken_ = count_;
  return std::exchange(events_, {});
}

void Tap::finish() {
  const std::scoped_lock lock(mutex_);
  done_ = taken_;
  dealt_with_.notify_all();
}

void Tap::flush() {
  std::unique_lock lock(mutex_);
  if (listener_ == std::this_thread::get_id()) return;
  const uint64_t posted = count_;
  dealt_with_.wait_for(lock, kFlushTime, [&] { return done_ >= posted; });
}

}  // namespace pgsdk
