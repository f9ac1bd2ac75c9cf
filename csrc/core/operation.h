#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "core/array.h"
#include "core/clock.h"
#include "core/failure.h"
#include "core/limits.h"

namespace pgsdk {

struct Place {
  int rank;
  int size;
  uint64_t epoch = 0;  // how often the group has shrunk

  // Refuses a rank outside the group. `role` is the argument's name.
  void check(const char* role, int64_t other) const {
    if (other >= 0 && other < size) return;
    refuse(std::string(role) + " is " + std::to_string(other) + ", but the ranks are 0 to " +
           std::to_string(size - 1) + ".");
  }
};

inline void check_one_for_each_rank(const char* what, size_t count, int size) {
  if (count == static_cast<size_t>(size)) return;
  refuse(std::string(what) + " must have one entry for each of the " + std::to_string(size) +
         " ranks, but has " + std::to_string(count) + ".");
}

[[noreturn]] inline void refuse_more_operations() {
  refuse("too many operations are pending; the limit is " + std::to_string(kMaxPendingOperations) +
         ". Wait for some of them first.");
}

using SharedFailure = std::shared_ptr<const Failure>;

// The owner of an operation's memory. It is called and destroyed with no lock held, and never on
// the progress thread, so it may block.
class Attachment {
 public:
  Attachment() = default;
  Attachment(const Attachment&) = delete;
  Attachment& operator=(const Attachment&) = delete;
  virtual ~Attachment() = default;
  // Called once the operation has ended, if it is watched.
  virtual void notify(const SharedFailure& failure) = 0;
};

// An operation in brief, cheap enough to take each time. The shape lives as long as the operation.
struct Summary {
  Summary(const char* name, const Array* first = nullptr, size_t bytes = 0)
      : name(name), bytes(bytes) {
    if (first == nullptr) return;
    dtype = first->dtype.name;
    shape = first->shape;
  }

  const char* name;
  size_t bytes;            // of its inputs or its outputs, whichever are more
  std::string_view dtype;  // and shape: of its first tensor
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

  Operation(Type type, Place place) : type(type), epoch(place.epoch) {}
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  // The call as its user would write it.
  virtual std::string describe() const = 0;
  virtual Summary summary() const = 0;
  // Its arrays, if it can run again once they point at other memory that does not overlap.
  virtual Sides sides() { return {}; }
  // Lets one that has succeeded be submitted again. Only for its sole owner.
  virtual void renew() {
    done_.store(false, std::memory_order_relaxed);  // submitting it publishes this
    serial = 0;
  }

  // Acquire: pairs with `end`, and makes the outputs and the failure visible.
  bool done() const { return done_.load(std::memory_order_acquire); }
  // Null after success. Only once done.
  const SharedFailure& failure() const { return failure_; }
  void end(SharedFailure failure) {
    failure_ = std::move(failure);
    done_.store(true, std::memory_order_release);  // pairs with `done`
  }

  const Type type;
  const uint64_t epoch;  // of the membership that it was made for
  Duration timeout{};
  TimePoint deadline = kNever;
  std::unique_ptr<Attachment> attachment;
  uint64_t serial = 0;  // of its record in the journal, if it has one
  int watcher = -1;     // which notifier thread reports the end, if any

 private:
  std::atomic<bool> done_ = false;
  SharedFailure failure_;
};

using Operations = std::vector<std::shared_ptr<Operation>>;

}  // namespace pgsdk
