#include "torch/group/session.h"

#include "torch/backends/backend_work.h"
#include "torch/backends/layouts.h"
#include "torch/group/sparse.h"
#include "torch/util/gil.h"
#include "torch/work/sendrecv_work.h"

namespace pgsdk {

std::shared_ptr<Communicator> Session::communicator() const {
  const std::scoped_lock lock(mutex_);
  return communicator_;
}

Membership Session::membership() const {
  const std::scoped_lock lock(mutex_);
  return communicator_->membership();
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

WorkPointer Session::issue(const Call& call) {
  if (hook_.is_set()) {
    if (WorkPointer instead = hook_.before(call, membership())) return instead;
  }
  if (is_sparse(call)) return issue_sparse(call);
  return is_native(call) ? submit(build(call), call.options) : dispatch(call);
}

WorkPointer Session::issue_pair(const Call& send, const Call& recv) {
  if (!is_direct(send) || !is_direct(recv)) {
    check(recv);
    Call held = send;
    held.options.awaits_recv = true;
    const WorkPointer sent = issue(held);
    WorkPointer received;
    try {
      received = issue(recv);
    } catch (const Failure&) {
      launch_held();
      throw;
    }
    launch_held();  // The recv has not done so if it went to another backend.
    return join_sendrecv(sent, std::move(received));
  }
  WorkPointer sent = reuse_or_build(send);
  WorkPointer received = reuse_or_build(recv);
  sent->submit(send.options.timeout.value_or(timeout()), received.get());
  return batches_.note(join_sendrecv(std::move(sent), std::move(received)));
}

void Session::check(const Call& call) const {
  if (is_sparse(call)) return check_summable(call.first.outputs[0], call.signature.op);
  backends::Layouts layouts;
  make_operation(call, membership(), layouts);
}

WorkPointer Session::issue_natively(const Call& call) {
  hook_.before(call.signature, call.options);
  return submit(build(call), call.options);
}

WorkPointer Session::issue(const Signature& signature, const CallOptions& options, Make make) {
  hook_.before(signature, options);
  const auto checked = [&](Membership membership, Tensors& kept) {
    std::shared_ptr<Operation> operation = make(membership, kept);
    if (has_dispatched_) {
      Accesses accesses;
      operation->list_accesses(accesses);
      if (kept.before) kept.before->list_accesses(accesses);
      dispatcher()->table().check_readable(accesses);
    }
    return operation;
  };
  return submit(build(signature, options, checked), options);
}

WorkPointer Session::build(const Call& call) {
  const CallOptions& options = call.options;
  return build(call.signature, options, [&](Membership membership, Tensors& kept) {
    if (options.factor != nullptr) {
      check_readable(*options.factor);
      kept.factor = options.factor->item<double>();
    }
    std::shared_ptr<Operation> operation = make_operation(call, membership, kept);
    if (call.signature.kind != CallKind::kAllreduce) return operation;
    auto& allreduce = static_cast<Collective&>(*operation);
    allreduce.compress(compression_);
    // The outputs are scaled before the ranks have compared their calls. A failure must undo that.
    if (kept.factor) kept.scale(call.first.outputs, *kept.factor);
    if (options.restore || kept.factor) allreduce.restore_on_failure();
    return operation;
  });
}

WorkPointer Session::issue_sparse(const Call& call) {
  if (call.options.factor != nullptr) refuse("a sparse tensor takes no PREMUL_SUM.");
  const at::Tensor& tensor = call.first.outputs[0];
  check_summable(tensor, call.signature.op);
  communicator()->prepare_to_watch();
  WorkPointer work = issue(call.signature, call.options, [&](Membership membership, Tensors& kept) {
    if (!tensor.is_coalesced() || !tensor.is_cpu()) check_readable(tensor._values());
    std::shared_ptr<Operation> sum = make_sparse_sum(tensor, call.signature, membership, kept);
    note_sparse_output(tensor, sum);
    return sum;
  });
  work->getFuture();  // This has the sum written even if nobody waits.
  return work;
}

// Every operation on the native backend passes through here, unless its Work is reused.
WorkPointer Session::build(const Signature& signature, const CallOptions& options, Make make) {
  std::shared_ptr<Communicator> current = communicator();
  auto tensors = std::make_unique<Tensors>();
  std::shared_ptr<Operation> operation = make(current->membership(), *tensors);
  if (options.staged != nullptr) tensors->add_copies(*options.staged);
  operation->before = std::move(tensors->before);
  operation->after = std::move(tensors->after);
  operation->attachment = std::move(tensors);
  WorkPointer work = c10::make_intrusive<Work>(std::move(current), std::move(operation), signature);
  if (options.timed_as_in_torch) work->time_as_in_torch(timeout_);
  return work;
}

WorkPointer Session::dispatch(const Call& call) {
  const std::shared_ptr<backends::Dispatcher> current = dispatcher();
  if (!current) refuse("the group has not been initialized.");
  has_dispatched_ = true;
  const WithoutGil released;
  const Duration limit = call.options.timeout.value_or(timeout());
  return batches_.note(c10::make_intrusive<backends::BackendWork>(
      current, current->submit(call, limit, batches_.is_open())));
}

void Session::launch_held() {
  if (!has_dispatched_ || batches_.is_open()) return;
  const WithoutGil released;
  dispatcher()->launch_held();
}

c10::intrusive_ptr<c10d::Work> Session::end_batch() {
  c10::intrusive_ptr<c10d::Work> batch = batches_.close();
  launch_held();
  return batch;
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
        static_cast<Tensors&>(*writer->attachment).builder->settle();
    }
    return check_readable(tensor._values());
  }
  if (tensor.numel() == 0 || tensor.is_meta()) return;
  const Array array = backends::layout_of(tensor);
  const Access access(array, false);
  if (has_dispatched_) dispatcher()->table().check_readable({&access, 1});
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

}  // namespace pgsdk
