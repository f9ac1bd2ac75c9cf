#include "torch/session.h"

#include "core/collective.h"
#include "core/transfer.h"
#include "torch/backend_work.h"
#include "torch/gil.h"
#include "torch/sparse.h"

namespace pgsdk {
namespace {

using backends::Call;
using backends::Kind;
using c10d::OpType;

const at::Tensor& the_one(at::TensorList tensors) {
  if (tensors.size() != 1)
    refuse("expected one tensor, got " + std::to_string(tensors.size()) + ".");
  return tensors[0];
}

void check_paired(size_t outputs, size_t inputs) {
  if (outputs == inputs && inputs > 0) return;
  refuse("expected as many outputs as inputs, and at least one; got " + std::to_string(outputs) +
         " and " + std::to_string(inputs) + ".");
}

// A part for each narrow tensor.
std::vector<Call::Part> fused_parts(at::TensorList narrow, c10::ArrayRef<at::TensorList> wides,
                                    bool gathers) {
  std::vector<Call::Part> parts;
  for (size_t i = 0; i < narrow.size(); ++i) {
    Call::Part& part = parts.emplace_back(Call::Part{{narrow[i]}, wides[i].vec()});
    if (gathers) part.outputs.swap(part.inputs);
  }
  return parts;
}

Call call_of(Kind kind, at::TensorList outputs, at::TensorList inputs,
             std::optional<int64_t> peer = std::nullopt, ReduceOp op = ReduceOp::kSum) {
  return {kind, {Call::Part{outputs.vec(), inputs.vec()}}, op, peer};
}

}  // namespace

ReduceOp reduce_op_from_torch(c10d::ReduceOp::RedOpType op) {
  static_assert(static_cast<int>(ReduceOp::kBxor) == c10d::ReduceOp::BXOR, "the same order");
  if (op >= kReduceOpCount) {
    refuse(
        "PREMUL_SUM works only through torch's all_reduce and reduce_scatter functions. Scale the "
        "tensor, then sum.");
  }
  return static_cast<ReduceOp>(op);
}

std::shared_ptr<Communicator> Session::communicator() const {
  const std::scoped_lock lock(mutex_);
  return communicator_;
}

Place Session::place() const {
  const std::scoped_lock lock(mutex_);
  return communicator_->place();
}

void Session::replace(std::shared_ptr<Communicator> communicator) {
  const std::shared_ptr<Shelf> old = std::exchange(shelf_, std::make_shared<Shelf>());
  const std::scoped_lock lock(mutex_);
  communicator_.swap(communicator);
}

std::shared_ptr<backends::Dispatcher> Session::dispatcher() const {
  const std::scoped_lock lock(mutex_);
  return dispatcher_;
}

void Session::dispatch_with(std::shared_ptr<backends::Dispatcher> dispatcher) {
  native_on_cpu_ = dispatcher->native_on_cpu();
  const std::scoped_lock lock(mutex_);
  dispatcher_.swap(dispatcher);
}

// Every operation passes through here. For another backend, it is the check between ranks.
template <typename Make>
WorkPointer Session::submit_to(std::shared_ptr<Communicator> current, OpType type, Timeout timeout,
                               const Make& make) {
  auto tensors = std::make_unique<Tensors>();
  std::shared_ptr<Operation> operation = make(current->place(), *tensors);
  operation->attachment = std::move(tensors);
  WorkPointer work = c10::make_intrusive<Work>(std::move(current), std::move(operation), type);
  work->submit(timeout.value_or(timeout_));
  return work;
}

template <typename Make>
WorkPointer Session::submit(OpType type, Timeout timeout, const Make& make) {
  gate_.pass(type, timeout);
  return batches_.note(submit_to(communicator(), type, timeout, make));
}

WorkPointer Session::dispatch(OpType type, Timeout timeout, Call call) {
  gate_.pass(type, timeout);
  const std::shared_ptr<backends::Dispatcher> current = dispatcher();
  if (!current) refuse("the group has not been initialized.");
  has_dispatched_ = true;
  const WithoutGil released;
  std::shared_ptr<backends::Job> job = current->submit(
      std::move(call), timeout.value_or(timeout_), [&](const backends::Dispatcher::Make& make) {
        submit_to(current->communicator(), type, timeout, make);
      });
  return batches_.note(c10::make_intrusive<backends::BackendWork>(current, std::move(job), type));
}

WorkPointer Session::issue(OpType type, Timeout timeout, Maker make) {
  return submit(type, timeout, make);
}

template <typename Plan>
WorkPointer Session::collective(OpType type, Timeout timeout, const Plan& plan) {
  return submit(type, timeout, [&](Place place, Tensors& kept) {
    auto operation = std::make_shared<Collective>(place);
    plan(*operation, kept);
    return operation;
  });
}

WorkPointer Session::agree(bool flag, Timeout timeout) {
  return submit(OpType::UNKNOWN, timeout, [&](Place place, Tensors& kept) {
    auto vote = std::make_shared<Vote>(place, false, flag);
    kept.vote = vote.get();
    return vote;
  });
}

WorkPointer Session::barrier(Timeout timeout) {
  if (has_dispatched_ && dispatcher()->has_pending()) {
    return dispatch(OpType::BARRIER, timeout, call_of(Kind::kBarrier, {}, {}));
  }
  return collective(OpType::BARRIER, timeout, [](Collective& call, Tensors&) { call.barrier(); });
}

WorkPointer Session::allreduce(List tensors, ReduceOp op, Timeout timeout, bool restore) {
  if (gate_.is_kept()) {
    if (WorkPointer instead = gate_.allreduce(place(), tensors, op, timeout)) return instead;
  }
  if (tensors.size() == 1 && tensors[0].is_sparse()) {
    return allreduce_sparse(*this, tensors[0], op, timeout);
  }
  if (!is_native(tensors)) {
    Call call = call_of(Kind::kAllreduce, tensors, {}, std::nullopt, op);
    call.restore = restore;
    return dispatch(OpType::ALLREDUCE, timeout, std::move(call));
  }
  return collective(OpType::ALLREDUCE, timeout, [&](Collective& call, Tensors& kept) {
    call.allreduce(kept.outputs(tensors), op, compression_);
    if (restore) call.restore_on_failure();
  });
}

WorkPointer Session::broadcast(List tensors, int64_t root, Timeout timeout) {
  if (!is_native(tensors)) {
    return dispatch(OpType::BROADCAST, timeout, call_of(Kind::kBroadcast, tensors, {}, root));
  }
  return collective(OpType::BROADCAST, timeout, [&](Collective& call, Tensors& kept) {
    call.broadcast(kept.outputs(tensors), root);
  });
}

WorkPointer Session::reduce(List tensors, int64_t root, ReduceOp op, Timeout timeout) {
  if (!is_native(tensors)) {
    return dispatch(OpType::REDUCE, timeout, call_of(Kind::kReduce, tensors, {}, root, op));
  }
  return collective(OpType::REDUCE, timeout, [&](Collective& call, Tensors& kept) {
    call.reduce(kept.outputs(tensors), root, op);
  });
}

WorkPointer Session::allgather(c10::ArrayRef<List> wides, List inputs, Timeout timeout) {
  check_paired(wides.size(), inputs.size());
  if (!is_native(inputs)) {
    return dispatch(OpType::ALLGATHER, timeout,
                    {Kind::kAllgather, fused_parts(inputs, wides, true)});
  }
  return allgather_natively(wides, inputs, timeout);
}

WorkPointer Session::allgather_natively(c10::ArrayRef<List> wides, List inputs, Timeout timeout) {
  return collective(OpType::ALLGATHER, timeout, [&](Collective& call, Tensors& kept) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      call.allgather(kept.outputs(wides[i]), kept.input(inputs[i]));
    }
    call.check_fused_overlap();
  });
}

WorkPointer Session::reduce_scatter(List outputs, c10::ArrayRef<List> wides, ReduceOp op,
                                    Timeout timeout) {
  check_paired(outputs.size(), wides.size());
  if (!is_native(outputs)) {
    return dispatch(OpType::REDUCE_SCATTER, timeout,
                    {Kind::kReduceScatter, fused_parts(outputs, wides, false), op});
  }
  return collective(OpType::REDUCE_SCATTER, timeout, [&](Collective& call, Tensors& kept) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      call.reduce_scatter(kept.output(outputs[i]), kept.inputs(wides[i]), op);
    }
    call.check_fused_overlap();
  });
}

WorkPointer Session::gather(List wide, const at::Tensor& input, int64_t root, Timeout timeout) {
  if (!is_native(input)) {
    return dispatch(OpType::GATHER, timeout, call_of(Kind::kGather, wide, input, root));
  }
  return collective(OpType::GATHER, timeout, [&](Collective& call, Tensors& kept) {
    call.gather(kept.outputs(wide), kept.input(input), root);
  });
}

WorkPointer Session::scatter(const at::Tensor& output, List wide, int64_t root, Timeout timeout) {
  if (!is_native(output)) {
    return dispatch(OpType::SCATTER, timeout, call_of(Kind::kScatter, output, wide, root));
  }
  return collective(OpType::SCATTER, timeout, [&](Collective& call, Tensors& kept) {
    call.scatter(kept.output(output), kept.inputs(wide), root);
  });
}

WorkPointer Session::alltoall(List outputs, List inputs, Timeout timeout) {
  if (!is_native(inputs)) {
    return dispatch(OpType::ALLTOALL, timeout, call_of(Kind::kAlltoall, outputs, inputs));
  }
  return collective(OpType::ALLTOALL, timeout, [&](Collective& call, Tensors& kept) {
    call.alltoall(kept.outputs(outputs), kept.inputs(inputs));
  });
}

WorkPointer Session::alltoall(const at::Tensor& output, const at::Tensor& input,
                              Splits output_splits, Splits input_splits, Timeout timeout) {
  if (!is_native(input)) {
    Call call = call_of(Kind::kAlltoall, output, input);
    call.splits = {output_splits.vec(), input_splits.vec()};
    return dispatch(OpType::ALLTOALL_BASE, timeout, std::move(call));
  }
  return collective(OpType::ALLTOALL_BASE, timeout, [&](Collective& call, Tensors& kept) {
    call.alltoall(kept.output(output), kept.input(input), output_splits, input_splits);
  });
}

WorkPointer Session::send(List tensors, int64_t dst, int64_t tag, Timeout timeout) {
  if (!is_native(tensors)) {
    Call call = call_of(Kind::kSend, {}, the_one(tensors), dst);
    call.tag = tag;
    return dispatch(OpType::SEND, timeout, std::move(call));
  }
  return submit(OpType::SEND, timeout, [&](Place place, Tensors& kept) {
    return std::make_shared<Transfer>(Operation::Type::kSend, place, kept.input(the_one(tensors)),
                                      dst, tag);
  });
}

WorkPointer Session::recv(List tensors, std::optional<int64_t> src, int64_t tag, Timeout timeout) {
  if (!is_native(tensors)) {
    Call call = call_of(Kind::kRecv, the_one(tensors), {}, src);
    call.tag = tag;
    return dispatch(src ? OpType::RECV : OpType::RECVANYSOURCE, timeout, std::move(call));
  }
  return submit(src ? OpType::RECV : OpType::RECVANYSOURCE, timeout,
                [&](Place place, Tensors& kept) {
                  return std::make_shared<Transfer>(Operation::Type::kRecv, place,
                                                    kept.output(the_one(tensors)), src, tag);
                });
}

}  // namespace pgsdk
