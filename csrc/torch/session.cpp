#include "torch/session.h"

#include "core/collective.h"
#include "core/transfer.h"
#include "torch/gil.h"

namespace pgsdk {
namespace {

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

}  // namespace

ReduceOp reduce_op_from_torch(c10d::ReduceOp::RedOpType op) {
  static_assert(static_cast<int>(ReduceOp::kBxor) == c10d::ReduceOp::BXOR, "the same order");
  if (op >= kReduceOpCount) refuse("PREMUL_SUM is not supported. Scale the tensor, then sum.");
  return static_cast<ReduceOp>(op);
}

void Session::close(std::optional<Duration> patience) const {
  const WithoutGil released;
  communicator_->close(patience, check_signals);
}

WorkPointer Session::submit(std::shared_ptr<Operation> operation, std::unique_ptr<Tensors> tensors,
                            OpType type, Timeout timeout) {
  operation->attachment = std::move(tensors);
  operation->timeout = timeout.value_or(timeout_);
  communicator_->submit(operation);
  return c10::make_intrusive<Work>(communicator_, std::move(operation), type);
}

template <typename Plan>
WorkPointer Session::collective(OpType type, Timeout timeout, const Plan& plan) {
  auto tensors = std::make_unique<Tensors>();
  auto operation = std::make_shared<Collective>(communicator_->place());
  plan(*operation, *tensors);
  return submit(std::move(operation), std::move(tensors), type, timeout);
}

WorkPointer Session::barrier(Timeout timeout) {
  return collective(OpType::BARRIER, timeout, [](Collective& call, Tensors&) { call.barrier(); });
}

WorkPointer Session::allreduce(List tensors, ReduceOp op, Timeout timeout) {
  return collective(OpType::ALLREDUCE, timeout, [&](Collective& call, Tensors& kept) {
    call.allreduce(kept.outputs(tensors), op);
  });
}

WorkPointer Session::broadcast(List tensors, int64_t root, Timeout timeout) {
  return collective(OpType::BROADCAST, timeout, [&](Collective& call, Tensors& kept) {
    call.broadcast(kept.outputs(tensors), root);
  });
}

WorkPointer Session::reduce(List tensors, int64_t root, ReduceOp op, Timeout timeout) {
  return collective(OpType::REDUCE, timeout, [&](Collective& call, Tensors& kept) {
    call.reduce(kept.outputs(tensors), root, op);
  });
}

WorkPointer Session::allgather(c10::ArrayRef<List> wides, List inputs, Timeout timeout) {
  check_paired(wides.size(), inputs.size());
  return collective(OpType::ALLGATHER, timeout, [&](Collective& call, Tensors& kept) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      call.allgather(kept.outputs(wides[i]), kept.input(inputs[i]));
    }
  });
}

WorkPointer Session::reduce_scatter(List outputs, c10::ArrayRef<List> wides, ReduceOp op,
                                    Timeout timeout) {
  check_paired(outputs.size(), wides.size());
  return collective(OpType::REDUCE_SCATTER, timeout, [&](Collective& call, Tensors& kept) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      call.reduce_scatter(kept.output(outputs[i]), kept.inputs(wides[i]), op);
    }
  });
}

WorkPointer Session::gather(List wide, const at::Tensor& input, int64_t root, Timeout timeout) {
  return collective(OpType::GATHER, timeout, [&](Collective& call, Tensors& kept) {
    call.gather(kept.outputs(wide), kept.input(input), root);
  });
}

WorkPointer Session::scatter(const at::Tensor& output, List wide, int64_t root, Timeout timeout) {
  return collective(OpType::SCATTER, timeout, [&](Collective& call, Tensors& kept) {
    call.scatter(kept.output(output), kept.inputs(wide), root);
  });
}

WorkPointer Session::alltoall(List outputs, List inputs, Timeout timeout) {
  return collective(OpType::ALLTOALL, timeout, [&](Collective& call, Tensors& kept) {
    call.alltoall(kept.outputs(outputs), kept.inputs(inputs));
  });
}

WorkPointer Session::alltoall(const at::Tensor& output, const at::Tensor& input,
                              Splits output_splits, Splits input_splits, Timeout timeout) {
  return collective(OpType::ALLTOALL_BASE, timeout, [&](Collective& call, Tensors& kept) {
    call.alltoall(kept.output(output), kept.input(input), output_splits, input_splits);
  });
}

WorkPointer Session::send(List tensors, int64_t dst, int64_t tag, Timeout timeout) {
  auto kept = std::make_unique<Tensors>();
  auto send = std::make_shared<Transfer>(Operation::Type::kSend, communicator_->place(),
                                         kept->input(the_one(tensors)), dst, tag);
  return submit(std::move(send), std::move(kept), OpType::SEND, timeout);
}

WorkPointer Session::recv(List tensors, std::optional<int64_t> src, int64_t tag, Timeout timeout) {
  auto kept = std::make_unique<Tensors>();
  auto recv = std::make_shared<Transfer>(Operation::Type::kRecv, communicator_->place(),
                                         kept->output(the_one(tensors)), src, tag);
  return submit(std::move(recv), std::move(kept), src ? OpType::RECV : OpType::RECVANYSOURCE,
                timeout);
}

}  // namespace pgsdk
