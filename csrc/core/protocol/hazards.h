// Finds the pending operations that use the same memory as a new one.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "core/memory/array.h"

namespace pgsdk {

class Operation;

// An array that an operation reads or writes, and the addresses that it spans.
struct Access {
  Access(const Array& array, bool written);

  const Array* array;
  uintptr_t begin;
  uintptr_t end;
  bool written;
};
using Accesses = std::vector<Access>;

inline void add_accesses(std::span<const Array> arrays, bool written, Accesses& accesses) {
  for (const Array& array : arrays) {
    if (array.bytes > 0) accesses.emplace_back(array, written);
  }
}

// Whether the two share a byte that one of them writes.
bool conflict(const Access& first, const Access& second);

// An index of the memory that pending operations use. A search costs about the logarithm of their
// number, plus its matches. It must outlive the uses that are not released. Not thread-safe.
class Hazards {
 public:
  class Use;
  using Uses = std::vector<std::shared_ptr<Use>>;

  bool empty() const { return uses_ == 0; }
  // The arrays must stay where they are until the use is released.
  std::shared_ptr<Use> add(Operation& operation, bool collective, std::span<const Access> accesses);
  // The uses that conflict with `accesses`. Operations on exactly the same view of memory already
  // wait for each other, unless they are sends, so only the latest of those is listed.
  Uses conflicts(std::span<const Access> accesses, bool with_collectives) const;
  // From now on, leaves out the sends that read only what `accesses` overwrite.
  void forget_overwritten(std::span<const Access> accesses);

 private:
  // Spans of one kind whose lengths have the same number of bits are sorted together, which bounds
  // how far ahead of an address a span can begin and still reach it.
  struct Key {
    uint8_t kind;
    uint8_t length_bits;
    uintptr_t begin;
    uintptr_t end;
    uint64_t layout;  // Tells strided views with the same ends apart.
    auto operator<=>(const Key&) const = default;
  };
  struct User {
    Use* use;
    Access access;
  };
  using Users = std::list<User>;
  using Views = std::map<Key, Users>;
  static constexpr uint8_t kWrites = 1;
  static constexpr uint8_t kCollective = 2;

  template <typename Visit>
  void each_view_near(const Access& access, uint8_t kind, const Visit& visit) const;

  Views views_;
  // For each kind, a bit for each length that may be in use.
  std::array<uint64_t, 4> length_bits_{};
  size_t uses_ = 0;
};

// One operation's entries in the index, and the earlier uses that it must wait for.
class Hazards::Use : public std::enable_shared_from_this<Use> {
 public:
  Use(Hazards& index, Operation& operation) : index_(&index), operation_(&operation) {
    ++index.uses_;
  }
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;
  ~Use() { release(); }

  // This is valid only until the use is released.
  Operation& operation() const { return *operation_; }
  // Says that the operation no longer touches that memory.
  void release() noexcept;
  // Whether all uses in `earlier` are released, and all that those still had to wait for.
  bool is_free_to_start();

  Uses earlier;

 private:
  friend Hazards;

  void leave_index() noexcept;

  Hazards* index_;  // Null once released.
  Operation* operation_;
  std::vector<std::pair<Views::iterator, Users::iterator>> entries_;
};

}  // namespace pgsdk
