#include "torch/backends/staging.h"

#include <ATen/ATen.h>

#include <map>

namespace pgsdk::backends {

Staging::Staging(const Call& call, int rank, int size, bool on_device, TimePoint deadline)
    : size_(size), on_device_(on_device), factor_(call.factor) {
  const Kind kind = call.kind;
  Step step{kind, {}, {}, call.op, static_cast<int>(call.peer.value_or(-1)), deadline};
  if (kind == Kind::kAllreduce || kind == Kind::kBroadcast || kind == Kind::kReduce) {
    add_in_place(call, step, rank);
    return;
  }
  const bool wide_output =
      kind == Kind::kAllgather || kind == Kind::kGather || kind == Kind::kAlltoall;
  const bool wide_input =
      kind == Kind::kReduceScatter || kind == Kind::kScatter || kind == Kind::kAlltoall;
  const Call::Splits splits = call.splits.value_or(Call::Splits());
  for (const auto& [outputs, inputs] : call.parts) {
    const at::Tensor& sample = (outputs.empty() ? inputs : outputs)[0];
    if (kind != Kind::kSend) {
      step.output = wide_output ? wide(outputs, sample, Use::kWrite, splits.output)
                                : Side{flatten(outputs, sample, Use::kWrite), {}};
    }
    if (kind != Kind::kRecv) {
      step.input = wide_input ? wide(inputs, sample, factor_.defined() ? Use::kScratch : Use::kRead,
                                     splits.input)
                              : Side{flatten(inputs, sample, Use::kRead), {}};
    }
    // With these alone, one rank's tensors may be empty while another's are not.
    const bool lopsided =
        kind == Kind::kGather || kind == Kind::kScatter || kind == Kind::kAlltoall;
    const auto filled = [](const Side& side) {
      return side.whole.defined() && side.whole.numel() > 0;
    };
    if (lopsided || filled(step.output) || filled(step.input)) steps_.push_back(step);
  }
}

// One step for each dtype.
void Staging::add_in_place(const Call& call, Step step, int rank) {
  Use use = Use::kUpdate;
  if (call.kind == Kind::kBroadcast) use = rank == step.peer ? Use::kRead : Use::kWrite;
  if (call.kind == Kind::kReduce && rank != step.peer) use = Use::kScratch;
  std::map<at::ScalarType, TensorVector> by_type;
  for (const at::Tensor& tensor : call.parts[0].outputs) {
    if (tensor.numel() > 0) by_type[tensor.scalar_type()].push_back(tensor);
  }
  for (const auto& [type, tensors] : by_type) {
    step.output.whole = flatten(tensors, tensors[0], use);
    steps_.push_back(step);
  }
}

at::Tensor Staging::flatten(const TensorVector& tensors, const at::Tensor& sample, Use use) {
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

Side Staging::wide(const TensorVector& tensors, const at::Tensor& sample, Use use,
                   at::IntArrayRef row_splits) {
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
    const at::Tensor& terms = step.input.whole.defined() ? step.input.whole : step.output.whole;
    terms.mul_(on_device_ ? factor_ : factor_.cpu());
  }
}

void Staging::copy_out() const {
  for (const auto& [theirs, ours] : copies_out_) theirs.copy_(ours, true);
}

}  // namespace pgsdk::backends
