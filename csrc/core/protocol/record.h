#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/common/clock.h"
#include "core/common/failure.h"

namespace pgsdk {

// What is remembered of an operation. It owns nothing: its texts last as long as the process.
struct Record {
  static constexpr size_t kDimensions = 6;  // the last takes in any further ones
  static constexpr int kNone = -1;

  bool pending() const { return end == kNever; }
  bool collective() const { return sequence != kNone; }

  const char* name = "";
  std::string_view dtype;
  uint64_t bytes = 0;
  uint64_t serial = 0;       // counts a rank's operations of all kinds, from 1
  int64_t sequence = kNone;  // counts a membership's collectives, from 0
  TimePoint start;
  TimePoint end = kNever;
  uint32_t epoch = 0;
  int32_t peer = kNone;
  int32_t tag = kNone;
  uint8_t dimensions = 0;
  uint8_t total = 0;  // which of the flight recorder's totals counts it
  bool failed = false;
  Cause cause = Cause::kUsage;  // if it failed
  std::array<int64_t, kDimensions> shape{};
};

// The operations of one name that have ended.
struct Total {
  const char* name;
  uint64_t succeeded = 0;
  uint64_t failed = 0;
  uint64_t bytes = 0;  // of those that succeeded
  Duration time{};
};

}  // namespace pgsdk
