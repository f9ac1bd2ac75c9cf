#pragma once

#include <string>

#include "core/common/failure.h"

namespace pgsdk {

// A rank's position in a group. It never changes: a shrink makes a new one, with the next epoch.
struct Membership {
  int rank;
  int size;
  uint64_t epoch = 0;

  // Refuses a rank outside the group. `role` is the name of the argument.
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

}  // namespace pgsdk
