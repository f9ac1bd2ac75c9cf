// One interface to every kind of backend: a Python class, a C++ plug-in, or one of c10d's.
#pragma once

#include "torch/tensors/call.h"
#include "torch/util/device.h"
#include "torch/util/py_handle.h"

namespace pgsdk::backends {

// A contiguous, one-dimensional tensor, and the pieces that it is cut into.
struct Side {
  at::Tensor whole;
  TensorVector pieces;  // One for each rank, on a side that has a piece for each. Otherwise empty.
};

// What a backend is asked to do. An operation in place, and a recv, have only an output.
struct Step : Signature {
  int root() const { return static_cast<int>(peer.value_or(-1)); }  // Or the peer of a transfer.

  Side output;
  Side input;
  TimePoint deadline;
};

inline Step transfer_step(CallKind kind, const at::Tensor& tensor, int peer, TimePoint deadline) {
  Step step{{.kind = kind, .peer = peer}, {}, {}, deadline};
  (kind == CallKind::kSend ? step.input : step.output).whole = tensor;
  return step;
}

// A backend that has been made. Only one thread at a time may run steps on it.
class Adapter {
 public:
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;
  virtual ~Adapter() = default;

  // Returns once the step is done, or on a device once it is queued on the current stream. Returns
  // false if the backend does not support it.
  virtual bool run(const Step& step) = 0;
  // The same for sends and recvs that must all progress at once, as in a group of NCCL's.
  virtual bool run_together(std::span<const Step> /*transfers*/) { return false; }
  // Throws if something that was queued has failed since. Thread-safe.
  virtual void check() {}
  // Thread-safe. Only the first call does anything, and the others wait for it.
  void abort();
  void close();

  const Membership membership;
  const at::Device device;  // That of its first call.
  // Whether it takes tensors where they are, instead of copies in host memory.
  const bool on_device;

 protected:
  explicit Adapter(const pybind11::object& made);
  virtual void interrupt() {}
  // Lets go of the backend, so that Python's reference is the last.
  virtual void release() {}

  const PyHandle& made() const { return made_; }

 private:
  PyHandle made_;
  std::once_flag aborted_;
};

}  // namespace pgsdk::backends
