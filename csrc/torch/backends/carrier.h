// One face for every kind of backend: a Python class, a C++ plug-in, or one of c10d's.
#pragma once

#include "torch/backends/call.h"
#include "torch/util/held.h"

namespace pgsdk::backends {

// A contiguous, one-dimensional tensor, and the pieces that it is cut into.
struct Side {
  at::Tensor whole;
  TensorVector pieces;  // one for each rank on a wide side, and otherwise none
};

// What a backend is asked to do. An operation in place, and a recv, have only an output.
struct Step {
  Kind kind;
  Side output;
  Side input;
  ReduceOp op = ReduceOp::kSum;
  int peer = -1;  // or root
  TimePoint deadline;
};

// A backend that has been made. One thread at a time may call `run`.
class Carrier {
 public:
  // Takes a `Made` of the Python package. Needs the GIL.
  static std::shared_ptr<Carrier> of(const pybind11::object& made);

  Carrier(const Carrier&) = delete;
  Carrier& operator=(const Carrier&) = delete;
  virtual ~Carrier() = default;

  // Returns once the step is done, or on a device once it is queued on the current stream. False
  // if the backend lacks it.
  virtual bool run(const Step& step) = 0;
  // Throws if something that was queued has failed since. Thread-safe.
  virtual void check() {}
  // Thread-safe. Only the first call does anything, and the others wait for it.
  void abort();
  void close();

  const Place place;
  // Whether it takes tensors where they are, instead of copies in host memory.
  const bool on_device;

 protected:
  explicit Carrier(const pybind11::object& made);
  virtual void interrupt() {}
  // Lets go of the backend, so that Python's reference is the last.
  virtual void release() {}

  const Held& made() const { return made_; }

 private:
  Held made_;
  std::once_flag aborted_;
};

}  // namespace pgsdk::backends
