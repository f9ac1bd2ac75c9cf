#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "core/common/clock.h"
#include "core/common/failure.h"
#include "core/common/limits.h"
#include "core/memory/array.h"
#include "core/protocol/hazards.h"
#include "core/protocol/local_work.h"
#include "core/protocol/membership.h"

namespace pgsdk {

[[noreturn]] inline void refuse_more_operations() {
  refuse("too many operations are pending; the limit is " + std::to_string(kMaxPendingOperations) +
         ". Wait for some of them first.");
}

using SharedFailure = std::shared_ptr<const Failure>;

// The owner of an operation's memory. It is notified and destroyed with no lock held, and never on
// the progress thread, so it may block then.
class Attachment {
 public:
  Attachment() = default;
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  virtual ~Attachment() = default;
  // Called once the operation has ended, if it is watched.
  virtual void notify(const SharedFailure& failure) = 0;
  // These keep the memory from being freed while the operation is pending, and must not block.
  // `unpin` returns whether the program tried to free some.
  virtual void pin() {}
  virtual bool unpin() noexcept { return false; }
};

// What the flight recorder and the profiler keep of an operation. The shape lives as long as the
// operation does.
struct Summary {
  Summary(const char* name, const Array* first = nullptr, size_t bytes = 0)
      : name(name), bytes(bytes) {
    if (first == nullptr) return;
    dtype = first->dtype.name;
    shape = first->shape;
  }

  const char* name;
  size_t bytes;            // The size of its inputs or of its outputs, whichever is larger.
  std::string_view dtype;  // This and the shape are those of its first tensor.
  std::span<const int64_t> shape;
};

struct Sides {
  std::span<Array> outputs;
  std::span<Array> inputs;
};

// A collective, a send, a recv or a vote. Once done, its memory is never touched again.
class Operation {
 public:
  enum class Type : uint8_t { kCollective, kSend, kRecv, kVote };
  // What the timeout counts from. The last two are how torch's backends count.
  enum class Countdown : uint8_t { kFromCall, kFromTurn, kFromWait };

  Operation(Type type, Membership membership) : type(type), epoch(membership.epoch) {}
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  // The call as its user would write it.
  virtual std::string describe() const = 0;
  virtual Summary summary() const = 0;
  // Adds the program's memory that the operation reads or writes.
  void list_accesses(Accesses& accesses) const;
  // Whether the earlier operations on its memory are out of the way.
  bool is_free_to_start() const { return !use || use->is_free_to_start(); }
  // Does a chunk of `before`. Returns false once there is none left.
  bool prepare_some() const { return before && before->advance(); }
  // Its arrays, if it can run again after they are pointed at other memory that does not overlap.
  virtual Sides sides() { return {}; }
  // Lets an operation that has succeeded be submitted again. Only its sole owner may call this.
  virtual void renew() {
    done_.store(false, std::memory_order_relaxed);  // Relaxed: submitting it publishes this.
    deadline = kNever;
  }

  // Acquire: pairs with `end`, and makes the outputs and the failure visible.
  bool done() const { return done_.load(std::memory_order_acquire); }
  // It is null after success, and valid only once the operation is done.
  const SharedFailure& failure() const { return failure_; }
  void end(SharedFailure failure) noexcept {
    failure_ = std::move(failure);
    if (std::exchange(pinned, false) && attachment->unpin()) blame_freed_memory();
    if (use || before || after) drop_extras();
    done_.store(true, std::memory_order_release);  // Release: pairs with `done`.
  }

  const Type type;
  const uint64_t epoch;  // The epoch of the membership that it was made for.
  Duration timeout{};
  Countdown countdown = Countdown::kFromCall;
  TimePoint deadline = kNever;
  std::unique_ptr<Attachment> attachment;
  bool pinned = false;
  std::unique_ptr<LocalWork> before;  // Copies that prepare its inputs.
  std::unique_ptr<LocalWork> after;   // Copies that follow a collective's success.
  std::shared_ptr<Hazards::Use> use;  // Null while few operations are pending and none conflict.
  uint64_t serial = 0;  // The number of its record in the flight recorder, until it has ended.
  int watcher = -1;     // Which thread of the callback executor reports its end, if any.

 private:
  virtual void list_own_accesses(Accesses& /*accesses*/) const {}
  void blame_freed_memory() noexcept;
  void drop_extras() noexcept;

  std::atomic<bool> done_ = false;
  SharedFailure failure_;
};

[[noreturn]] void refuse_unwritten(const Operation& writer);

using Operations = std::vector<std::shared_ptr<Operation>>;

}  // namespace pgsdk
