#include "torch/backends/staging.h"

#include <ATen/ops/empty.h>

#include <map>

namespace pgsdk::backends {

Staging::Staging(const Call& call, int rank, int size, bool on_device, TimePoint deadline)
    : size_(size), on_device_(on_device) {
  if (call.options.factor != nullptr) factor_ = *call.options.factor;
  const CallKind kind = call.signature.kind;
  Step step{call.signature, {}, {}, deadline};
  if (step.is_transfer()) step.peer = 1 - rank;  // A transfer runs on a backend of two ranks.
  if (kind == CallKind::kAllreduce || kind == CallKind::kBroadcast || kind == CallKind::kReduce) {
    add_in_place(call, step, rank);
    return;
  }
  const bool wide_output =
      kind == CallKind::kAllgather || kind == CallKind::kGather || kind == CallKind::kAlltoall;
  const bool wide_input =
      kind == CallKind::kReduceScatter || kind == CallKind::kScatter || kind == CallKind::kAlltoall;
  const Splits splits = call.splits.value_or(Splits());
  for (const auto& [outputs, inputs] : call.parts()) {
    const at::Tensor& sample = (outputs.empty() ? inputs : outputs)[0];
    if (kind != CallKind::kSend) {
      step.output = wide_output ? wide(outputs, sample, Use::kWrite, splits.output)
                                : Side{flatten(outputs, sample, Use::kWrite), {}};
    }
    if (kind != CallKind::kRecv) {
      step.input = wide_input ? wide(inputs, sample, factor_.defined() ? Use::kScratch : Use::kRead,
                                     splits.input)
                              : Side{flatten(inputs, sample, Use::kRead), {}};
    }
    // Only in these can one rank's tensors be empty while another's are not.
    const bool uneven =
        kind == CallKind::kGather || kind == CallKind::kScatter || kind == CallKind::kAlltoall;
    const auto filled = [](const Side& side) {
      return side.whole.defined() && side.whole.numel() > 0;
    };
    if (uneven || filled(step.output) || filled(step.input)) steps_.push_back(step);
  }
}

// Adds one step for each dtype.
void Staging::add_in_place(const Call& call, Step step, int rank) {
  Use use = Use::kUpdate;
  if (step.kind == CallKind::kBroadcast) use = rank == step.root() ? Use::kRead : Use::kWrite;
  if (step.kind == CallKind::kReduce && rank != step.root()) use = Use::kScratch;
  std::map<at::ScalarType, TensorVector> by_type;
  for (const at::Tensor& tensor : call.first.outputs) {
    if (tensor.numel() > 0) by_type[tensor.scalar_type()].push_back(tensor);
  }
  for (const auto& [type, tensors] : by_type) {
    step.output.whole = flatten(tensors, tensors[0], use);
    steps_.push_back(step);
  }
}

at::Tensor Staging::flatten(at::TensorList tensors, const at::Tensor& sample, Use use) {
  if (on_device_ && tensors.size() == 1 && use != Use::kScratch) {
    const at::Tensor& only = tensors[0];
    if (only.is_contiguous() && !only.is_conj() && !only.is_neg()) {
      return only.as_strided({only.numel()}, {1});
    }
  }
  int64_t length = 0;
  for (const at::Tensor& tensor : tensors) length += tensor.numel();
  at::TensorOptions options = at::dtype(sample.scalar_type());
  options = on_device_
                ? options.device(sample.device())
                : options.device(at::kCPU).pinned_memory(sample.is_cuda() || sample.is_xpu());
  at::Tensor whole = at::empty({length}, options);
  int64_t offset = 0;
  for (const at::Tensor& tensor : tensors) {
    const Copy copy{tensor, whole.narrow(0, offset, tensor.numel()).view(tensor.sizes())};
    if (use != Use::kWrite) copies_in_.push_back(copy);
    if (use == Use::kWrite || use == Use::kUpdate) copies_out_.push_back(copy);
    offset += tensor.numel();
  }
  return whole;
}

Side Staging::wide(at::TensorList tensors, const at::Tensor& sample, Use use,
                   std::span<const int64_t> row_splits) {
  const at::Tensor whole = flatten(tensors, sample, use);
  if (tensors.empty()) return {whole, {}};
  std::vector<int64_t> lengths(size_, whole.numel() / size_);
  if (tensors.size() > 1) {
    std::ranges::transform(tensors, lengths.begin(), &at::Tensor::numel);
  } else if (!row_splits.empty() && whole.numel() > 0) {
    const int64_t row = tensors[0].dim() == 0 ? 1 : whole.numel() / tensors[0].size(0);
    std::ranges::transform(row_splits, lengths.begin(), [&](int64_t rows) { return rows * row; });
  }
  return {whole, whole.split_with_sizes(lengths)};
}

void Staging::copy_in() const {
  for (const auto& [theirs, ours] : copies_in_)
    ours.copy_(theirs, !factor_.defined() || on_device_);
  if (!factor_.defined()) return;
  for (const Step& step : steps_) {
    const at::Tensor& operands = step.input.whole.defined() ? step.input.whole : step.output.whole;
    operands.mul_(on_device_ ? factor_ : factor_.cpu());
  }
}

void Staging::copy_out() {
  for (const auto& [theirs, ours] : copies_out_) theirs.copy_(ours, true);
  copies_in_.clear();
  copies_out_.clear();
}

}  // namespace pgsdk::backends
