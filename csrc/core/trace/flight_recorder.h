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

  explicit FlightRecorder(Place place) : place_(place) {}

  // `capacity` is rounded up to a power of two, and has no effect once there are records.
  void configure(std::string identity, size_t capacity);
  // The record that an operation would get if it were submitted now.
  Record draft(const Operation& operation, TimePoint now) const;
  // After the engine has taken the operation. With no memory left, it goes unrecorded.
  void begin(Operation& operation, TimePoint now) noexcept;
  // After each use of the engine, and before its ended operations are taken away.
  void follow(Engine& engine) noexcept try {
    if (!engine.ended().empty()) end(engine.ended());
    if (engine.failure() != failure_ || engine.place().epoch != place_.epoch) note_change(engine);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next call catches up
  }
  void sample_if_due(const Engine& engine, TimePoint now) {
    if (waits_.due(now)) sample(engine, now);
  }
  // Before a long sleep, all of which will be charged to those who are awaited now.
  void sample(const Engine& engine, TimePoint now) noexcept;
  void close();

  // With the `count` latest records, and the `count` oldest pending collectives and transfers.
  // `engine` is null once closed.
  Status status(const Engine* engine, size_t count);
  // Made on first use.
  EventQueue& events();
  // Acquire: pairs with `event queue`.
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
  Place place_;
  size_t capacity_ = kDefaultCapacity;
  std::vector<Record> ring_;  // it grows into its capacity, so unused pages stay untouched
  std::map<uint64_t, Record> overtaken_;  // pending operations that the ring has moved past
  uint64_t serial_ = 0;
  uint64_t issued_ = 0;
  uint64_t pending_ = 0;
  std::vector<uint32_t> transfers_;  // how many are pending with each peer
  std::vector<Total> totals_;
  PeerWaits waits_;
  SharedFailure failure_;
  bool closed_ = false;
  std::unique_ptr<EventQueue> events_;
  std::atomic<EventQueue*> active_events_ = nullptr;
};

}  // namespace pgsdk
