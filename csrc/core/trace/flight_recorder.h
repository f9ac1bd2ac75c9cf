#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <vector>

#include "core/engine/engine.h"
#include "core/trace/event_queue.h"
#include "core/trace/peer_waits.h"
#include "core/trace/status.h"

namespace pgsdk {

// The records of a rank's latest operations and of all its pending ones, with running totals.
//
// It is always on, so an operation costs it one reading of the clock and no allocation or lock.
// Its owner's lock guards everything but `active_events`.
class FlightRecorder {
 public:
  static constexpr size_t kDefaultCapacity = 1024;
  static constexpr size_t kMaxCapacity = size_t{1} << 16U;

  explicit FlightRecorder(Membership membership) : membership_(membership) {}

  // `capacity` is rounded up to a power of two, and has no effect once there are records.
  void configure(std::string identity, size_t capacity);
  // The record that an operation would get if it were submitted now.
  Record draft(const Operation& operation, TimePoint now) const;
  // Call this after the engine has taken the operation. If no memory is left, it is not recorded.
  void begin(Operation& operation, TimePoint now) noexcept;
  void note_awaited(const Operation& operation);
  // Call this after each use of the engine, and before its ended operations are taken away.
  void follow(Engine& engine) noexcept try {
    if (!engine.ended().empty()) end(engine.ended());
    if (engine.failure() != failure_ || engine.membership().epoch != membership_.epoch)
      note_change(engine);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next call catches up
  }
  void sample_if_due(const Engine& engine, TimePoint now) {
    if (waits_.due(now)) sample(engine, now);
  }
  // Call this before a long sleep, all of which is then charged to the peers that are awaited now.
  void sample(const Engine& engine, TimePoint now) noexcept;
  void close();

  // With the `count` latest records, and the `count` oldest pending collectives and transfers.
  // `engine` is null once closed.
  Status status(const Engine* engine, size_t count);
  // The queue is made on first use.
  EventQueue& events();
  // Acquire: pairs with the store in `events`.
  EventQueue* active_events() const { return active_events_.load(std::memory_order_acquire); }

 private:
  Record& next_slot();
  uint8_t total_for(const char* name);
  void end(const Operations& operations);
  void end(Record& record, const Operation& operation, TimePoint now);
  void note_change(const Engine& engine);
  std::vector<int> awaited(const Engine& engine) const;
  void post(EventQueue::Event::Kind kind, const Record& record = {});

  std::string identity_;
  Membership membership_;
  size_t capacity_ = kDefaultCapacity;
  std::vector<Record> ring_;  // It grows into its capacity, so unused pages stay untouched.
  std::map<uint64_t, Record> overtaken_;  // Pending operations that the ring has moved past.
  uint64_t serial_ = 0;
  uint64_t issued_ = 0;
  uint64_t pending_ = 0;
  std::vector<uint32_t> transfers_;  // How many are pending with each peer.
  std::vector<Total> totals_;
  PeerWaits waits_;
  SharedFailure failure_;
  bool closed_ = false;
  std::unique_ptr<EventQueue> events_;
  std::atomic<EventQueue*> active_events_ = nullptr;
};

}  // namespace pgsdk
