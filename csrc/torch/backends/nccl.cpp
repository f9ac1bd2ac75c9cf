#include "torch/backends/nccl.h"

#include <ATen/ops/empty.h>

#include "torch/backends/c10d.h"
#include "torch/util/gil.h"

namespace pgsdk::backends {
namespace {

// An abort frees the communicator, so it lets a launch end first. One that takes longer than this
// is waiting for a peer, and only the abort can end it.
constexpr std::chrono::milliseconds kLongestLaunch(200);

void reinterpret(Side& side, at::ScalarType type) {
  if (side.whole.defined()) side.whole = side.whole.view(type);
  for (at::Tensor& piece : side.pieces) piece = piece.view(type);
}

// NCCL knows neither bool nor complex numbers, but most of their reductions are ones that it has.
Step in_nccl_types(Step step) {
  using enum ReduceOp;
  if (!step.reduces()) return step;
  at::ScalarType type = step.output.whole.scalar_type();
  if (type == at::kBool && step.op != kBxor && step.op != kAvg) {
    step.op = step.op == kSum || step.op == kMax || step.op == kBor ? kMax : kMin;
    type = at::kByte;
  } else if (c10::isComplexType(type) && (step.op == kSum || step.op == kAvg)) {
    type = c10::toRealValueType(type);
  } else {
    return step;
  }
  reinterpret(step.output, type);
  reinterpret(step.input, type);
  return step;
}

class NcclAdapter final : public C10dAdapter<c10d::Backend> {
 public:
  NcclAdapter(const pybind11::object& made, pybind11::handle backend)
      : C10dAdapter(made, backend, /*on_current_stream=*/true) {
    const WithoutGil released;
    TensorVector nothing = {at::empty({0}, at::dtype(at::kByte).device(device))};
    probe_ = target().allreduce(nothing);
    probe_->synchronize();
  }

  bool run(const Step& step) override {
    const std::unique_lock lock = begin_launch();
    return C10dAdapter::run(in_nccl_types(step));
  }

  bool run_together(std::span<const Step> transfers) override {
    const std::unique_lock lock = begin_launch();
    target().startCoalescing();
    try {
      for (const Step& step : transfers) C10dAdapter::start(step, kNoTimeout);
    } catch (const std::exception&) {
      target().endCoalescing();  // NCCL's group belongs to the thread, and would outlast this one.
      throw;
    }
    if (const Started work = target().endCoalescing()) work->synchronize();
    return true;
  }

  void check() override {
    const DeviceScope scope(device);
    const std::scoped_lock lock(probing_);
    if (!probe_) return;
    probe_->isCompleted();  // This asks the communicator for its error.
    if (const std::exception_ptr error = probe_->exception()) std::rethrow_exception(error);
  }

 private:
  std::unique_lock<std::timed_mutex> begin_launch() {
    std::unique_lock lock(launching_);
    if (interrupted_) throw std::runtime_error("it has been aborted.");
    return lock;
  }

  void interrupt() override {
    interrupted_ = true;
    const std::unique_lock lock(launching_, kLongestLaunch);
  }

  void release() override {
    const std::scoped_lock lock(probing_);
    probe_.reset();
    C10dAdapter::release();
  }

  // Unlike Gloo, it takes lists of uneven pieces.
  std::optional<Started> start(const Step& step, std::chrono::milliseconds timeout) override {
    if (step.kind == CallKind::kAllgather && !even(step.output.pieces)) {
      Side output = step.output;
      reinterpret(output, at::kByte);
      std::vector<TensorVector> outputs = {output.pieces};
      TensorVector inputs = {as_bytes(step.input.whole)};
      return target().allgather(outputs, inputs,
                                options_for<c10d::AllgatherOptions>(step, timeout));
    }
    if (step.kind == CallKind::kReduceScatter && !even(step.input.pieces) && reduces(step)) {
      TensorVector outputs = {step.output.whole};
      std::vector<TensorVector> inputs = {step.input.pieces};
      return target().reduce_scatter(outputs, inputs,
                                     options_for<c10d::ReduceScatterOptions>(step, timeout));
    }
    return C10dAdapter::start(step, timeout);
  }

  std::timed_mutex launching_;
  std::atomic<bool> interrupted_ = false;
  std::mutex probing_;
  // With torch's watchdog off, only a Work reports the communicator's errors. That of an empty
  // allreduce holds no memory, and NCCL launches nothing for it.
  Started probe_;
};

}  // namespace

std::shared_ptr<Adapter> nccl_adapter(const pybind11::object& made, pybind11::handle backend) {
  return std::make_shared<NcclAdapter>(made, backend);
}

}  // namespace pgsdk::backends
