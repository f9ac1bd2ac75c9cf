// Lets a Join see each of a group's collectives before it is issued, whatever form the call has.
#pragma once

#include <pybind11/pybind11.h>

#include <atomic>
#include <optional>

#include "core/reduce/reducer.h"
#include "torch/work/work.h"

namespace pgsdk {

// Calls `keeper(name, tensors, op, timeout)` on the issuing thread, with the GIL. The keeper may
// issue operations, raise to refuse the call, or for an allreduce give a Work in the call's stead.
class Gate {
 public:
  using Timeout = std::optional<Duration>;

  // These two need the GIL. None stands for no keeper.
  pybind11::object keeper() const;
  void set_keeper(const pybind11::object& keeper);

  // Null if the call is to go ahead.
  WorkPointer allreduce(Place place, at::TensorList tensors, ReduceOp op, Timeout timeout) const;
  // For every operation. It leaves out allreduces, sends and recvs.
  void pass(c10d::OpType type, Timeout timeout) const {
    if (is_kept()) ask(type, timeout);
  }
  // Relaxed: only a hint, as the keeper is read under the GIL.
  bool is_kept() const { return keeper_.load(std::memory_order_relaxed) != nullptr; }

 private:
  void ask(c10d::OpType type, Timeout timeout) const;
  WorkPointer call(std::string_view name, at::TensorList tensors, std::string_view op,
                   Timeout timeout) const;

  // Owned. A keeper holds its group, so it is never left for this to drop without the GIL.
  std::atomic<PyObject*> keeper_ = nullptr;
};

}  // namespace pgsdk
