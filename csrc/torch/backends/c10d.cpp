#include "torch/backends/c10d.h"

#include <torch/csrc/utils/pybind.h>

namespace py = pybind11;

namespace pgsdk::backends {
namespace {

// The group's deadline must come first, as only it names the cause and leaves the process alive.
constexpr std::chrono::seconds kTimeoutSlack(2);

// What Gloo, NCCL and MPI all reduce, and reduce alike. Their min and max may drop a NaN.
bool commonly_reduced(at::ScalarType type, ReduceOp op) {
  const bool integer =
      type == at::kChar || type == at::kByte || type == at::kInt || type == at::kLong;
  const bool real =
      type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16;
  return (integer || real) && op <= ReduceOp::kMax;
}

// c10d has no way to ask whether an operation is supported, so this looks for its base classes'
// messages.
bool says_unsupported(const c10::Error& error) {
  const std::string_view text = error.what_without_backtrace();
  return text.find("does not support") != std::string_view::npos ||
         text.starts_with("No backend type associated");
}

}  // namespace

template <typename Target>
C10dAdapter<Target>::C10dAdapter(const py::object& made, py::handle target, bool on_current_stream)
    : Adapter(made),
      target_(c10::intrusive_ptr<Target>::reclaim_copy(target.cast<Target*>())),
      averages_(made.attr("averages").cast<bool>()),
      on_current_stream_(on_current_stream) {}

template <typename Target>
bool C10dAdapter<Target>::run(const Step& step) {
  const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(
      std::max(step.deadline - Clock::now(), Duration()) + kTimeoutSlack);
  std::optional<Started> work;
  try {
    work = start(step, timeout);
  } catch (const c10::Error& error) {
    if (!says_unsupported(error)) throw;
  }
  if (!work) return false;
  if (*work && on_current_stream_) {
    (*work)->synchronize();
  } else if (*work) {
    // With a timeout, a backend on a device would block this thread instead of the stream.
    (*work)->wait(on_device ? kNoTimeout : timeout);
  }
  if (step.op == ReduceOp::kAvg && !averages_) step.output.whole.div_(membership.size);
  return true;
}

template <typename Target>
bool C10dAdapter<Target>::reduces(const Step& step) const {
  const at::ScalarType type = step.output.whole.scalar_type();
  // A sum of halves may overflow where their average does not.
  if (step.op == ReduceOp::kAvg && !averages_ && type == at::kHalf) return false;
  return commonly_reduced(type, step.op);
}

template <typename Target>
std::vector<int64_t> C10dAdapter<Target>::splits_of(const Side& side, int only_peer) const {
  std::vector<int64_t> splits(membership.size);
  for (size_t i = 0; i < side.pieces.size(); ++i)
    splits[i] = static_cast<int64_t>(side.pieces[i].nbytes());
  if (side.pieces.empty()) splits.at(only_peer) = static_cast<int64_t>(side.whole.nbytes());
  return splits;
}

// These deprecated names are the only ones that every supported torch has.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
template <typename Target>
auto C10dAdapter<Target>::start(const Step& step, std::chrono::milliseconds timeout)
    -> std::optional<Started> {
  at::Tensor output = step.output.whole;
  at::Tensor input = step.input.whole;
  TensorVector one = {output.defined() ? output : input};
  switch (step.kind) {
    case CallKind::kAllreduce:
      if (!reduces(step)) return std::nullopt;
      return target_->allreduce(one, options_for<c10d::AllreduceOptions>(step, timeout));
    case CallKind::kReduce:
      if (!reduces(step)) return std::nullopt;
      return target_->reduce(one, options_for<c10d::ReduceOptions>(step, timeout));
    case CallKind::kReduceScatter:
      if (!reduces(step) || !even(step.input.pieces)) return std::nullopt;
      return target_->_reduce_scatter_base(output, input,
                                           options_for<c10d::ReduceScatterOptions>(step, timeout));
    default:
      break;
  }
  one[0] = as_bytes(one[0]);
  if (step.kind == CallKind::kSend) return target_->send(one, step.root(), 0);
  if (step.kind == CallKind::kRecv) return target_->recv(one, step.root(), 0);
  if (step.kind == CallKind::kBroadcast) {
    return target_->broadcast(one, options_for<c10d::BroadcastOptions>(step, timeout));
  }
  output = as_bytes(output);
  input = as_bytes(input);
  if (step.kind == CallKind::kAllgather) {
    if (!even(step.output.pieces)) return std::nullopt;
    return target_->_allgather_base(output, input,
                                    options_for<c10d::AllgatherOptions>(step, timeout));
  }
  // A gather or a scatter also runs as an alltoall, because c10d's need equal pieces and only the
  // root knows whether they are.
  std::vector<int64_t> output_splits = splits_of(step.output, step.root());
  std::vector<int64_t> input_splits = splits_of(step.input, step.root());
  return target_->alltoall_base(output, input, output_splits, input_splits,
                                options_for<c10d::AllToAllOptions>(step, timeout));
}
#pragma GCC diagnostic pop

template class C10dAdapter<c10d::Backend>;

std::shared_ptr<Adapter> c10d_adapter(const py::object& made, py::handle backend) {
  if (py::isinstance<c10d::ProcessGroup>(backend)) {
    return std::make_shared<C10dAdapter<c10d::ProcessGroup>>(made, backend, false);
  }
  if (py::isinstance<c10d::Backend>(backend)) {
    return std::make_shared<C10dAdapter<c10d::Backend>>(made, backend, false);
  }
  return nullptr;
}

}  // namespace pgsdk::backends
