// Lets a Join see each of a group's collectives before it is issued, whatever form the call has.
#pragma once

#include <pybind11/pybind11.h>

#include <atomic>
#include <optional>

#include "core/reduce/reducer.h"
#include "torch/work/work.h"

namespace pgsdk {

// Calls `callback(name, tensors, op, timeout)` on the issuing thread, with the GIL. The callback
// may issue operations, raise to refuse the call, or for an allreduce return a Work to use instead.
class CallHook {
 public:
  // These two need the GIL. None stands for no callback.
  pybind11::object callback() const;
  void set_callback(const pybind11::object& callback);

  // Returns null if the call is to go ahead.
  WorkPointer before(const Call& call, Membership membership) const;
  // The same for a call that cannot be replaced. It passes over allreduces, sends and recvs.
  void before(const Signature& signature, const CallOptions& options) const {
    if (!is_set() || signature.is_transfer() || signature.kind == CallKind::kAllreduce) return;
    run(signature, {}, options);
  }
  // Relaxed: this is only a hint, as the callback is read under the GIL.
  bool is_set() const { return callback_.load(std::memory_order_relaxed) != nullptr; }

 private:
  WorkPointer run(const Signature& signature, at::TensorList tensors,
                  const CallOptions& options) const;

  // This owns a reference. A callback holds its group, so it is never left to be dropped here.
  std::atomic<PyObject*> callback_ = nullptr;
};

}  // namespace pgsdk
