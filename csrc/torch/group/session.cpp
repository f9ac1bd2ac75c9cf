#include "torch/group/session.h"

#include "core/collectives/collective.h"
#include "core/p2p/transfer.h"
#include "torch/group/sparse.h"
#include "torch/python/backend_work.h"
#include "torch/util/gil.h"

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
  const std::shared_ptr<WorkCache> old = std::exchange(cache_, std::make_shared<WorkCache>());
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
WorkPointer Session::submit_to(std::shared_ptr<Communicator> current, OpType type, Options options,
                               const Make& make) {
  auto tensors = std::make_unique<Tensors>();
  std::shared_ptr<Operation> operation = make(current->place(), *tensors);
  if (options.staged != nullptr) tensors->add_copies(*options.staged);
  operation->before = std::move(tensors->before);
  operation->after = std::move(tensors->after);
  operation->attachment = std::move(tensors);
  WorkPointer work = c10::make_intrusive<Work>(std::move(current), std::move(operation), type);
  if (options.timed_as_in_torch) work->time_as_in_torch(timeout_);
  work->submit(options.timeout.value_or(timeout()));
  return work;
}

template <typename Make>
WorkPointer Session::submit(OpType type, Options options, const Make& make) {
  gate_.pass(type, options.timeout);
  return batches_.note(submit_to(communicator(), type, options, make));
}

WorkPointer Session::dispatch(OpType type, Options options, Call call) {
  if (options.staged != nullptr) refuse("only the backend \"native\" takes this form of the call.");
  if (options.factor != nullptr) call.factor = *options.factor;
  gate_.pass(type, options.timeout);
  const std::shared_ptr<backends::Dispatcher> current = dispatcher();
  if (!current) refuse("the group has not been initialized.");
  has_dispatched_ = true;
  const WithoutGil released;
  std::shared_ptr<backends::Job> job =
      current->submit(std::move(call), options.timeout.value_or(timeout()),
                      [&](const backends::Dispatcher::Make& make) {
                        submit_to(current->communicator(), type, options.timeout, make);
                      });
  return batches_.note(c10::make_intrusive<backends::BackendWork>(current, std::move(job), type));
}

WorkPointer Session::issue(OpType type, Options options, Maker make) {
  return submit(type, options, [&](Place place, Tensors& kept) {
    std::shared_ptr<Operation> operation = make(place, kept);
    if (has_dispatched_) {
      Accesses accesses;
      operation->list_accesses(accesses);
      if (kept.before) kept.before->list_accesses(accesses);
      dispatcher()->check_readable(accesses);
    }
    return operation;
  });
}

void Session::check_readable(const at::Tensor& tensor) {
  if (tensor.is_sparse()) {
    Operations writers;
    {
      const std::scoped_lock lock(mutex_);
      const auto [first, last] = sparse_outputs_.equal_range(tensor.unsafeGetTensorImpl());
      for (auto entry = first; entry != last; ++entry) writers.push_back(entry->second.lock());
    }
    for (const std::shared_ptr<Operation>& writer : writers) {
      if (writer && !writer->done()) refuse_unwritten(*writer);
      if (writer && !writer->failure())
        static_cast<Tensors&>(*writer->attachment).outcome->settle();
    }
    return check_readable(tensor._values());
  }
  if (tensor.numel() == 0 || tensor.is_meta()) return;
  const Array array = backends::outline_of(tensor);
  const Access access(array, false);
  if (has_dispatched_) dispatcher()->check_readable({&access, 1});
  communicator()->check_readable(array);
}

void Session::note_sparse_output(const at::Tensor& tensor,
                                 const std::shared_ptr<Operation>& operation) {
  const std::scoped_lock lock(mutex_);
  if (sparse_outputs_.size() >= sparse_outputs_to_prune_at_) {
    std::erase_if(sparse_outputs_, [](const auto& entry) { return entry.second.expired(); });
    sparse_outputs_to_prune_at_ = 2 * sparse_outputs_.size();
  }
  sparse_outputs_.emplace(tensor.unsafeGetTensorImpl(), operation);
}

std::optional<double> Session::factor_in(Options options) {
  if (options.factor == nullptr) return std::nullopt;
  check_readable(*options.factor);
  return options.factor->item<double>();
}

template <typename Plan>
WorkPointer Session::collective(OpType type, Options options, const Plan& plan) {
  return submit(type, options, [&](Place place, Tensors& kept) {
    auto operation = std::make_shared<Collective>(place);
    plan(*operation, kept);
    return operation;
  });
}

WorkPointer Session::agree(bool flag, Options options) {
  return submit(OpType::UNKNOWN, options, [&](Place place, Tensors& kept) {
    auto vote = std::make_shared<Vote>(place, false, flag);
    kept.vote = vote.get();
    return vote;
  });
}

WorkPointer Session::barrier(Options options) {
  if (has_dispatched_ && dispatcher()->has_pending()) {
    return dispatch(OpType::BARRIER, options, call_of(Kind::kBarrier, {}, {}));
  }
  return collective(OpType::BARRIER, options, [](Collective& call, Tensors&) { call.barrier(); });
}

WorkPointer Session::allreduce(List tensors, ReduceOp op, Options options, bool restore) {
  if (gate_.is_kept()) {
    if (options.staged != nullptr || options.factor != nullptr) {
      refuse("inside a Join, an allreduce takes each tensor once, and no PREMUL_SUM.");
    }
    if (WorkPointer instead = gate_.allreduce(place(), tensors, op, options.timeout))
      return instead;
  }
  if (tensors.size() == 1 && tensors[0].is_sparse()) {
    if (options.factor != nullptr) refuse("a sparse tensor takes no PREMUL_SUM.");
    return allreduce_sparse(*this, tensors[0], op, options);
  }
  if (!is_native(tensors)) {
    Call call = call_of(Kind::kAllreduce, tensors, {}, std::nullopt, op);
    call.restore = restore;
    return dispatch(OpType::ALLREDUCE, options, std::move(call));
  }
  return collective(OpType::ALLREDUCE, options, [&](Collective& call, Tensors& kept) {
    call.allreduce(kept.outputs(tensors), op, compression_);
    // It is scaled before the ranks have compared their calls, so a failure must undo that.
    const std::optional<double> factor = factor_in(options);
    if (factor) kept.scale(tensors, *factor);
    if (restore || factor) call.restore_on_failure();
  });
}

WorkPointer Session::broadcast(List tensors, int64_t root, Options options) {
  if (!is_native(tensors)) {
    return dispatch(OpType::BROADCAST, options, call_of(Kind::kBroadcast, tensors, {}, root));
  }
  return collective(OpType::BROADCAST, options, [&](Collective& call, Tensors& kept) {
    call.broadcast(kept.outputs(tensors), root);
  });
}

WorkPointer Session::reduce(List tensors, int64_t root, ReduceOp op, Options options) {
  if (!is_native(tensors)) {
    return dispatch(OpType::REDUCE, options, call_of(Kind::kReduce, tensors, {}, root, op));
  }
  return collective(OpType::REDUCE, options, [&](Collective& call, Tensors& kept) {
    call.reduce(kept.outputs(tensors), root, op);
  });
}

WorkPointer Session::allgather(c10::ArrayRef<List> wides, List inputs, Options options) {
  check_paired(wides.size(), inputs.size());
  if (!is_native(inputs)) {
    return dispatch(OpType::ALLGATHER, options,
                    {Kind::kAllgather, fused_parts(inputs, wides, true)});
  }
  return allgather_natively(wides, inputs, options);
}

WorkPointer Session::allgather_natively(c10::ArrayRef<List> wides, List inputs, Options options) {
  return collective(OpType::ALLGATHER, options, [&](Collective& call, Tensors& kept) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      call.allgather(kept.outputs(wides[i]), kept.input(inputs[i]));
    }
    call.check_fused_overlap();
  });
}

WorkPointer Session::reduce_scatter(List outputs, c10::ArrayRef<List> wides, ReduceOp op,
                                    Options options) {
  check_paired(outputs.size(), wides.size());
  if (!is_native(outputs)) {
    return dispatch(OpType::REDUCE_SCATTER, options,
                    {Kind::kReduceScatter, fused_parts(outputs, wides, false), op});
  }
  return collective(OpType::REDUCE_SCATTER, options, [&](Collective& call, Tensors& kept) {
    const std::optional<double> factor = factor_in(options);
    for (size_t i = 0; i < outputs.size(); ++i) {
      call.reduce_scatter(kept.output(outputs[i]), kept.inputs(wides[i], factor), op);
    }
    call.check_fused_overlap();
  });
}

WorkPointer Session::gather(List wide, const at::Tensor& input, int64_t root, Options options) {
  if (!is_native(input)) {
    return dispatch(OpType::GATHER, options, call_of(Kind::kGather, wide, input, root));
  }
  return collective(OpType::GATHER, options, [&](Collective& call, Tensors& kept) {
    call.gather(kept.outputs(wide), kept.input(input), root);
  });
}

WorkPointer Session::scatter(const at::Tensor& output, List wide, int64_t root, Options options) {
  if (!is_native(output)) {
    return dispatch(OpType::SCATTER, options, call_of(Kind::kScatter, output, wide, root));
  }
  return collective(OpType::SCATTER, options, [&](Collective& call, Tensors& kept) {
    call.scatter(kept.output(output), kept.inputs(wide), root);
  });
}

WorkPointer Session::alltoall(List outputs, List inputs, Options options) {
  if (!is_native(inputs)) {
    return dispatch(OpType::ALLTOALL, options, call_of(Kind::kAlltoall, outputs, inputs));
  }
  return collective(OpType::ALLTOALL, options, [&](Collective& call, Tensors& kept) {
    call.alltoall(kept.outputs(outputs), kept.inputs(inputs));
  });
}

WorkPointer Session::alltoall(const at::Tensor& output, const at::Tensor& input,
                              Splits output_splits, Splits input_splits, Options options) {
  if (!is_native(input)) {
    Call call = call_of(Kind::kAlltoall, output, input);
    call.splits = {output_splits.vec(), input_splits.vec()};
    return dispatch(OpType::ALLTOALL_BASE, options, std::move(call));
  }
  return collective(OpType::ALLTOALL_BASE, options, [&](Collective& call, Tensors& kept) {
    call.alltoall(kept.output(output), kept.input(input), output_splits, input_splits);
  });
}

WorkPointer Session::send(List tensors, int64_t dst, int64_t tag, Options options) {
  if (!is_native(tensors)) {
    Call call = call_of(Kind::kSend, {}, the_one(tensors), dst);
    call.tag = tag;
    return dispatch(OpType::SEND, options, std::move(call));
  }
  return submit(OpType::SEND, options, [&](Place place, Tensors& kept) {
    return std::make_shared<Transfer>(Operation::Type::kSend, place, kept.input(the_one(tensors)),
                                      dst, tag);
  });
}

WorkPointer Session::recv(List tensors, std::optional<int64_t> src, int64_t tag, Options options) {
  if (!is_native(tensors)) {
    Call call = call_of(Kind::kRecv, the_one(tensors), {}, src);
    call.tag = tag;
    return dispatch(src ? OpType::RECV : OpType::RECVANYSOURCE, options, std::move(call));
  }
  return submit(src ? OpType::RECV : OpType::RECVANYSOURCE, options,
                [&](Place place, Tensors& kept) {
                  return std::make_shared<Transfer>(Operation::Type::kRecv, place,
                                                    kept.output(the_one(tensors)), src, tag);
                });
}

}  // namespace pgsdk
