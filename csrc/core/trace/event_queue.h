#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/protocol/operation.h"
#include "core/protocol/record.h"

namespace pgsdk {

// Passes what happens in a group to one listening thread, for hooks and logging. The group never
// waits for the listener, so a slow or stuck one only misses events. Thread-safe.
class EventQueue {
 public:
  struct Event {
    enum class Kind : uint8_t { kEnded, kFailed, kShrunk, kClosed };

    Kind kind;
    Record record{};        // Set for kEnded.
    SharedFailure failure;  // Set for kFailed.
    uint64_t missed = 0;    // How many operations were dropped just before it.
  };
  using Before = std::function<void(const Record&)>;

  static constexpr size_t kMaxBacklog = size_t{1} << 14U;

  // `before` is called by each thread that is about to issue an operation, with no lock held.
  void subscribe(Before before, bool to_ends);
  // Relaxed: only a hint, as `before` takes the lock.
  bool has_before() const { return has_before_.load(std::memory_order_relaxed); }
  void before(const Record& record);

  void post(Event event) noexcept;
  // Blocks until there are events. The last event ever is kClosed. It returns all at once, because
  // a listener that released the GIL for each would fall far behind a busy program.
  std::vector<Event> take();
  // Says that the events that were taken are dealt with.
  void finish();
  // Waits briefly for the listener to deal with all that has been posted. It does not wait if the
  // listener has been stuck since the last such wait. `interrupt` may throw to end the wait.
  void flush(TimePoint limit, const std::function<void()>& interrupt);

 private:
  // The listener ends only when it gets kClosed, so posting that event must need no memory.
  static std::vector<Event> room_for_last_events();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable dealt_with_;
  std::shared_ptr<const Before> before_;
  std::atomic<bool> has_before_ = false;
  bool wants_ends_ = false;
  std::vector<Event> events_ = room_for_last_events();
  uint64_t count_ = 0;
  uint64_t taken_ = 0;
  uint64_t done_ = 0;
  uint64_t missed_ = 0;
  std::optional<uint64_t> stuck_at_;
  std::thread::id listener_;
};

}  // namespace pgsdk
