#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/common/clock.h"
#include "core/common/failure.h"

namespace pgsdk {

// What the flight recorder keeps of an operation. It owns nothing, as its texts last as long as the
// process.
struct Record {
  static constexpr size_t kDimensions = 6;  // Any further ones are multiplied into the last.
  static constexpr int kNone = -1;

  bool pending() const { return end == kNever; }
  bool collective() const { return sequence != kNone; }

  const char* name = "";
  std::string_view dtype;
  uint64_t bytes = 0;
  uint64_t serial = 0;       // Counts a rank's operations of all kinds, from 1.
  int64_t sequence = kNone;  // Counts a membership's collectives, from 0.
  TimePoint start;
  TimePoint end = kNever;
  uint32_t epoch = 0;
  int32_t peer = kNone;
  int32_t tag = kNone;
  uint8_t dimensions = 0;
  uint8_t total = 0;         // Which of the flight recorder's totals counts it.
  bool awaited : 1 = false;  // The program has waited for it, polled it or taken its future.
  bool failed : 1 = false;
  Cause cause = Cause::kUsage;  // This counts only if it failed.
  std::array<int64_t, kDimensions> shape{};
};

// The operations of one name that have ended.
struct Total {
  const char* name;
  uint64_t succeeded = 0;
  uint64_t failed = 0;
  uint64_t bytes = 0;  // Only those that succeeded count.
  Duration time{};
};

}  // namespace pgsdk
