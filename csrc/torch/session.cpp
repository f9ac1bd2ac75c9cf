#include "torch/session.h"

#include "core/collective.h"
#include "core/transfer.h"
#include "torch/profiling.h"
#include "torch/sparse.h"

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

void Session::replace(std::shared_ptr<Communicator> communicator) {
  const std::scoped_lock lock(mutex_);
  communicator_.swap(communicator);
}

template <typename Make>
WorkPointer Session::submit(OpType type, Timeout timeout, const Make& make) {
  gate_.pass(type, timeout);
  std::shared_ptr<Communicator> current = communicator();
  auto tensors = std::make_unique<Tensors>();
  std::shared_ptr<Operation> operation = make(current->place(), *tensors);
  operation->attachment = std::move(tensors);
  operation->timeout = timeout.value_or(timeout_);
  const ProfilerSpan span(operation.get());
  current->submit(operation);
  return batches_.note(c10::make_intrusive<Work>(std::move(current), std::move(operation), type));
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
  return collective(OpType::BARRIER, timeout, [](Collective& call, Tensors&) { call.barrier(); });
}

WorkPointer Session::allreduce(List tensors, ReduceOp op, Timeout timeout, bool restore) {
  if (gate_.is_kept()) {
    if (WorkPointer instead = gate_.allreduce(place(), tensors, op, timeout)) return instead;
  }
  if (tensors.size() == 1 && tensors[0].is_sparse()) {
    return allreduce_sparse(*this, tensors[0], op, timeout);
  }
  return collective(OpType::ALLREDUCE, timeout, [&](Collective& call, Tensors& kept) {
    call.allreduce(kept.outputs(tensors), op);
    if (restore) call.restore_on_failure();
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
    call.check_fused_overlap();
  });
}

WorkPointer Session::reduce_scatter(List outputs, c10::ArrayRef<List> wides, ReduceOp op,
                                    Timeout timeout) {
  check_paired(outputs.size(), wides.size());
  return collective(OpType::REDUCE_SCATTER, timeout, [&](Collective& call, Tensors& kept) {
    for (size_t i = 0; i < outputs.size(); ++i) {
      call.reduce_scatter(kept.output(outputs[i]), kept.inputs(wides[i]), op);
    }
    call.check_fused_overlap();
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
  return submit(OpType::SEND, timeout, [&](Place place, Tensors& kept) {
    return std::make_shared<Transfer>(Operation::Type::kSend, place, kept.input(the_one(tensors)),
                                      dst, tag);
  });
}

WorkPointer Session::recv(List tensors, std::optional<int64_t> src, int64_t tag, Timeout timeout) {
  return submit(src ? OpType::RECV : OpType::RECVANYSOURCE, timeout,
                [&](Place place, Tensors& kept) {
                  return std::make_shared<Transfer>(Operation::Type::kRecv, place,
                                                    kept.output(the_one(tensors)), src, tag);
                });
}

}  // namespace pgsdk
