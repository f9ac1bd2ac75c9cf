#include "core/trace/flight_recorder.h"

#include <algorithm>
#include <bit>

namespace pgsdk {
namespace {

using Kind = EventQueue::Event::Kind;

const Transfer* as_transfer(const Operation& operation) {
  const bool is =
      operation.type == Operation::Type::kSend || operation.type == Operation::Type::kRecv;
  return is ? static_cast<const Transfer*>(&operation) : nullptr;
}

void summarize(Record& record, const Operation& operation, const Summary& summary) {
  record.name = summary.name;
  record.dtype = summary.dtype;
  record.bytes = summary.bytes;
  record.dimensions = static_cast<uint8_t>(std::min(summary.shape.size(), Record::kDimensions));
  for (size_t i = 0; i < summary.shape.size(); ++i) {
    if (i < Record::kDimensions) {
      record.shape[i] = summary.shape[i];
    } else {
      record.shape.back() *= summary.shape[i];
    }
  }
  const Transfer* transfer = as_transfer(operation);
  record.peer = transfer != nullptr ? transfer->peer : Record::kNone;
  record.tag = transfer != nullptr ? transfer->tag : Record::kNone;
  record.epoch = static_cast<uint32_t>(operation.epoch);
}

}  // namespace

void FlightRecorder::configure(std::string identity, size_t capacity) {
  identity_ = std::move(identity);
  if (ring_.empty()) capacity_ = std::bit_ceil(std::min(capacity, kMaxCapacity));
}

Record FlightRecorder::draft(const Operation& operation, TimePoint now) const {
  Record record;
  summarize(record, operation, operation.summary());
  if (operation.type == Operation::Type::kCollective) {
    record.sequence = static_cast<int64_t>(issued_);
  }
  record.start = now;
  return record;
}

Record& FlightRecorder::next_slot() {
  if (ring_.size() < capacity_) {
    ring_.reserve(capacity_);
    return ring_.emplace_back();
  }
  Record& slot = ring_[serial_ & (capacity_ - 1)];
  // The ring is larger than the first-level cache.
  const Record& next = ring_[(serial_ + 1) & (capacity_ - 1)];
  __builtin_prefetch(&next, 1);
  __builtin_prefetch(&next.shape, 1);
  if (slot.pending()) overtaken_.emplace(slot.serial, slot);
  return slot;
}

uint8_t FlightRecorder::total_for(const char* name) {
  // Names are compared by address here. The reader adds up any totals that have the same name.
  auto found = std::ranges::find(totals_, name, &Total::name);
  if (found == totals_.end()) found = totals_.insert(found, {name});
  return static_cast<uint8_t>(found - totals_.begin());
}

[[gnu::flatten]] void FlightRecorder::begin(Operation& operation, TimePoint now) noexcept try {
  // All that allocates comes before any count changes.
  waits_.mark(now, true);
  const Summary summary = operation.summary();
  const uint8_t total = total_for(summary.name);
  if (transfers_.empty()) transfers_.resize(membership_.size);
  Record& record = next_slot();
  summarize(record, operation, summary);
  record.serial = operation.serial = ++serial_;
  record.sequence = Record::kNone;
  if (operation.type == Operation::Type::kCollective) {
    issued_ = static_cast<const Collective&>(operation).sequence + 1;
    record.sequence = static_cast<int64_t>(issued_ - 1);
  }
  record.start = now;
  record.end = kNever;
  record.awaited = record.failed = false;
  record.total = total;
  if (record.peer != Record::kNone) ++transfers_[record.peer];
  ++pending_;
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): see the header
}

void FlightRecorder::note_awaited(const Operation& operation) {
  if (operation.serial == 0) return;
  Record& slot = ring_[(operation.serial - 1) & (capacity_ - 1)];
  if (slot.serial == operation.serial) {
    slot.awaited = true;
  } else if (const auto found = overtaken_.find(operation.serial); found != overtaken_.end()) {
    found->second.awaited = true;
  }
}

void FlightRecorder::end(const Operations& operations) {
  const TimePoint now = Clock::now();
  for (const auto& operation : operations) {
    const uint64_t serial = std::exchange(operation->serial, 0);
    if (serial == 0) continue;
    Record& slot = ring_[(serial - 1) & (capacity_ - 1)];
    if (slot.serial == serial) {
      end(slot, *operation, now);
    } else if (auto node = overtaken_.extract(serial)) {
      end(node.mapped(), *operation, now);
    }
  }
  waits_.mark(now, pending_ > 0);
}

void FlightRecorder::end(Record& record, const Operation& operation, TimePoint now) {
  --pending_;
  if (record.peer != Record::kNone) --transfers_[record.peer];
  // Only now does a recv know its source, or an object its size.
  if (record.dtype.empty() || (!record.collective() && record.peer == Record::kNone))
    summarize(record, operation, operation.summary());
  record.end = now;
  Total& total = totals_[record.total];
  total.time += now - record.start;
  if (operation.failure()) {
    record.failed = true;
    record.cause = operation.failure()->cause();
    ++total.failed;
  } else {
    ++total.succeeded;
    total.bytes += record.bytes;
  }
  if (events_) post(Kind::kEnded, record);
}

void FlightRecorder::note_change(const Engine& engine) {
  if (engine.membership().epoch != membership_.epoch) {
    waits_.keep(engine.survivors());
    membership_ = engine.membership();
    issued_ = 0;
    post(Kind::kShrunk);
  }
  if (std::exchange(failure_, engine.failure()) != failure_ && failure_) post(Kind::kFailed);
}

std::vector<int> FlightRecorder::awaited(const Engine& engine) const {
  std::vector<int> peers = engine.awaited();
  for (int peer = 0; std::cmp_less(peer, transfers_.size()); ++peer) {
    if (transfers_[peer] > 0) peers.push_back(peer);
  }
  std::ranges::sort(peers);
  peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
  return peers;
}

void FlightRecorder::sample(const Engine& engine, TimePoint now) noexcept try {
  if (pending_ > 0) waits_.sample(now, awaited(engine));
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): it is only a sample
}

void FlightRecorder::close() {
  closed_ = true;
  post(Kind::kClosed);
}

Status FlightRecorder::status(const Engine* engine, size_t count) {
  Status status{identity_, membership_, issued_, pending_, closed_, failure_,
                {},        {},          totals_, {},       {},      {}};
  if (engine != nullptr) {
    sample(*engine, Clock::now());
    status.awaited = awaited(*engine);
    for (const Roster::Member& member : engine->roster().members) {
      status.root_ranks.push_back(member.root_rank);
      status.job_ranks.push_back(member.job_rank);
    }
  }
  for (int peer = 0; peer < membership_.size; ++peer) status.waited.push_back(waits_.of(peer));

  size_t collectives = 0;
  size_t others = 0;
  const auto consider = [&](const Record& record, bool recent) {
    const bool oldest = record.pending() && (record.collective() ? collectives : others)++ < count;
    if (oldest || recent) status.records.push_back(record);
  };
  for (const auto& [serial, record] : overtaken_) consider(record, false);
  for (size_t age = ring_.size(); age > 0; --age) {
    consider(ring_[(serial_ - age) & (capacity_ - 1)], age <= count);
  }
  return status;
}

EventQueue& FlightRecorder::events() {
  if (!events_) {
    events_ = std::make_unique<EventQueue>();
    // Release: pairs with `active_events`.
    active_events_.store(events_.get(), std::memory_order_release);
    if (closed_) post(Kind::kClosed);
  }
  return *events_;
}

void FlightRecorder::post(Kind kind, const Record& record) {
  if (events_) events_->post({kind, record, kind == Kind::kFailed ? failure_ : nullptr});
}

}  // namespace pgsdk
