#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/backends/adapter.h"

namespace pgsdk::backends {

// For a Backend or a ProcessGroup of c10d, which have the same methods but no common base.
template <typename Target>
class C10dAdapter : public Adapter {
 public:
  // With `on_current_stream`, collectives are asked to run there, and no Work of theirs is waited
  // for on the host. Needs the GIL.
  C10dAdapter(const pybind11::object& made, pybind11::handle target, bool on_current_stream);

  bool run(const Step& step) override;

 protected:
  using Started = c10::intrusive_ptr<c10d::Work>;  // It may be null.

  // Gives nothing if the step is not supported.
  virtual std::optional<Started> start(const Step& step, std::chrono::milliseconds timeout);
  void release() override { target_.reset(); }

  Target& target() const { return *target_; }
  bool reduces(const Step& step) const;

  template <typename Options>
  Options options_for(const Step& step, std::chrono::milliseconds timeout) const {
    Options options;
    if (!on_device) options.timeout = timeout;
    if (on_current_stream_) options.asyncOp = false;
    if constexpr (requires { options.rootRank; }) options.rootRank = step.root();
    if constexpr (requires { options.reduceOp; }) {
      const ReduceOp op = step.op == ReduceOp::kAvg && !averages_ ? ReduceOp::kSum : step.op;
      options.reduceOp = static_cast<c10d::ReduceOp::RedOpType>(op);
    }
    return options;
  }

  // Backends differ in the dtypes that they know, so whatever is only moved goes as bytes.
  static at::Tensor as_bytes(const at::Tensor& tensor) { return tensor.view(at::kByte); }

  static bool even(const TensorVector& pieces) {
    return std::ranges::all_of(pieces,
                               [&](auto& piece) { return piece.numel() == pieces[0].numel(); });
  }

 private:
  std::vector<int64_t> splits_of(const Side& side, int only_peer) const;

  c10::intrusive_ptr<Target> target_;
  const bool averages_;
  const bool on_current_stream_;
};

// Null unless `backend` is a Backend or a ProcessGroup of c10d. Needs the GIL.
std::shared_ptr<Adapter> c10d_adapter(const pybind11::object& made, pybind11::handle backend);

}  // namespace pgsdk::backends
