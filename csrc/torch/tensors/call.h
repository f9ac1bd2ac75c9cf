// The one description of a call on tensors. Our call form and torch's both make one, and the Work
// cache, the native backend and the other backends all read it.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "core/collectives/collective.h"
#include "core/p2p/transfer.h"

namespace pgsdk {

using TensorVector = std::vector<at::Tensor>;

// A copy between dense CPU tensors of one dtype and size. Several sources are reduced.
struct LocalCopy {
  TensorVector sources;
  at::Tensor target;
  ReduceOp op = ReduceOp::kSum;
};

// Copies that run when it is a collective's turn. Only the native backend takes them.
struct Staged {
  // These run before the ranks have compared their calls, so they must not write an output.
  std::vector<LocalCopy> before;
  std::vector<LocalCopy> after;  // These run in order, and only after success.
  TensorVector results;          // If there are any, the Work gives these and not the outputs.
};

struct CallOptions {
  CallOptions() = default;
  CallOptions(std::optional<Duration> timeout) : timeout(timeout) {}

  std::optional<Duration> timeout;  // Without one, the group's counts.
  // Whether time counts as on Gloo: that of a send or a recv from its wait, and that of a
  // collective from its turn. A collective then also outlasts a wait that runs out.
  bool timed_as_in_torch = false;
  bool restore = false;      // Whether a failure must leave the outputs as they were.
  bool awaits_recv = false;  // Set on the send of a sendrecv, which NCCL groups with the recv.
  const Staged* staged = nullptr;
  // A tensor of one element, which an allreduce or a reduce_scatter multiplies its inputs by.
  const at::Tensor* factor = nullptr;
};

// It owns nothing, and so is valid only during the call.
struct Call {
  // The tensors, as `Collective::add` takes them. A send has one input, and a recv one output.
  struct Part {
    at::TensorList outputs;
    at::TensorList inputs;
  };

  Call(const Signature& signature, at::TensorList outputs, at::TensorList inputs,
       const CallOptions& options)
      : signature(signature), first{outputs, inputs}, options(options) {}
  Call(const Signature& signature, std::span<const Part> fused, const CallOptions& options)
      : signature(signature), first(fused[0]), fused(fused), options(options) {}

  std::span<const Part> parts() const { return fused.empty() ? std::span(&first, 1) : fused; }
  // Null if the call has no tensors.
  const at::Tensor* first_tensor() const {
    const at::TensorList side = first.outputs.empty() ? first.inputs : first.outputs;
    return side.empty() ? nullptr : side.data();
  }

  Signature signature;
  Part first;
  std::span<const Part> fused;  // All parts of an allgather or a reduce_scatter that has several.
  CallOptions options;
  std::optional<Splits> splits;  // Set for an alltoall of two tensors.
};

// Makes the core's operation for a call, or refuses the call. `view` turns tensors into arrays.
template <typename View>
std::shared_ptr<Operation> make_operation(const Call& call, Membership membership, View& view) {
  const Signature& signature = call.signature;
  if (signature.is_transfer()) {
    const bool sends = signature.kind == CallKind::kSend;
    const at::TensorList list = sends ? call.first.inputs : call.first.outputs;
    if (list.size() != 1) refuse("expected one tensor, got " + std::to_string(list.size()) + ".");
    return std::make_shared<Transfer>(
        sends ? Operation::Type::kSend : Operation::Type::kRecv, membership,
        sends ? view.input(list[0]) : view.output(list[0]), signature.peer, signature.tag);
  }
  auto collective = std::make_shared<Collective>(membership, signature);
  if (signature.kind == CallKind::kBarrier) return collective;
  for (const Call::Part& part : call.parts()) {
    Arrays outputs;
    Arrays inputs;
    outputs.reserve(part.outputs.size());
    inputs.reserve(part.inputs.size());
    for (const at::Tensor& tensor : part.outputs) outputs.push_back(view.output(tensor));
    for (const at::Tensor& tensor : part.inputs) inputs.push_back(view.input(tensor));
    collective->add(std::move(outputs), std::move(inputs), call.splits);
  }
  if (call.fused.size() > 1) collective->check_fused_overlap();
  return collective;
}

}  // namespace pgsdk
