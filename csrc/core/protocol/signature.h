#pragma once

#include <array>
#include <optional>

#include "core/reduce/reducer.h"

namespace pgsdk {

enum class CallKind : uint8_t {
  kAllreduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllgather,
  kGather,
  kScatter,
  kAlltoall,
  kBarrier,
  kSend,
  kRecv,
  kAgree,
};

// The name of the method, on a group and on a backend.
inline const char* name_of(CallKind kind) {
  static constexpr std::array kNames = {"allreduce", "reduce", "reduce_scatter", "broadcast",
                                        "allgather", "gather", "scatter",        "alltoall",
                                        "barrier",   "send",   "recv",           "agree"};
  return kNames.at(static_cast<size_t>(kind));
}

// What a call is, apart from its tensors. It is made once, where the arguments are parsed, and
// every layer from there down to the algorithms and the backends reads this same value.
struct Signature {
  CallKind kind = CallKind::kBarrier;
  ReduceOp op = ReduceOp::kSum;
  // The root, the destination or the source. A recv from any rank has none.
  std::optional<int64_t> peer = std::nullopt;
  int64_t tag = 0;

  bool reduces() const { return kind <= CallKind::kReduceScatter; }
  bool is_transfer() const { return kind == CallKind::kSend || kind == CallKind::kRecv; }
  bool operator==(const Signature& other) const = default;
};

}  // namespace pgsdk
