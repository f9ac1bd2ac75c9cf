#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "core/common/clock.h"
#include "core/reduce/reducer.h"

namespace pgsdk {

// A copy between dense CPU tensors of one dtype and size. Several sources are reduced.
struct LocalCopy {
  std::vector<at::Tensor> sources;
  at::Tensor target;
  ReduceOp op = ReduceOp::kSum;
};

// Copies that run in a collective's turn. Only the native backend takes them.
struct Staged {
  std::vector<LocalCopy> before;    // ahead of the check between ranks, so not to outputs
  std::vector<LocalCopy> after;     // in order, and only after success
  std::vector<at::Tensor> results;  // if any, in place of the call's outputs
};

// What any call may have beside its arguments. The pointers are used only during the call.
struct CallOptions {
  CallOptions() = default;
  CallOptions(std::optional<Duration> timeout) : timeout(timeout) {}

  std::optional<Duration> timeout;  // or else the group's
  // On the native backend, time counts as on Gloo: a send's or a recv's from its wait, and a
  // collective's from its turn. A collective then also outlasts a wait that runs out.
  bool timed_as_in_torch = false;
  const Staged* staged = nullptr;
  // Of one element. An allreduce or a reduce_scatter multiplies this rank's inputs by it.
  const at::Tensor* factor = nullptr;
};

}  // namespace pgsdk
