#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "core/runtime/communicator.h"
#include "torch/backends/dispatcher.h"
#include "torch/group/call_hook.h"
#include "torch/work/batch.h"
#include "torch/work/work_cache.h"

namespace pgsdk {

// Issues a group's calls, from both our call form and torch's. It sends each to the core or to the
// dispatcher of the group's present membership, and outlives a change of members. Thread-safe.
class Session {
 public:
  Session(std::shared_ptr<Communicator> communicator, Duration timeout, Compression compression)
      : communicator_(std::move(communicator)),
        timeout_(std::make_shared<std::atomic<Duration>>(timeout)),
        compression_(compression) {}

  WorkPointer issue(const Call& call);
  // The same, but it reuses the Work of an earlier call that was alike, if there is one. It is for
  // calls of one part, whose only option is a timeout. Needs the GIL.
  WorkPointer issue_cached(const Call& call);
  // Issues a send and a recv, or neither if one is refused. Needs the GIL.
  WorkPointer issue_pair(const Call& send, const Call& recv);
  // For the library's own CPU tensors, whatever the group's backends are.
  WorkPointer issue_natively(const Call& call);
  // For an operation that the caller puts together: a vote, or one that carries objects.
  using Make = c10::function_ref<std::shared_ptr<Operation>(Membership, Tensors&)>;
  WorkPointer issue(const Signature& signature, const CallOptions& options, Make make);

  // Whether a call goes to the core as it is, so that it may be built and submitted in two steps.
  bool is_direct(const Call& call) const {
    return !hook_.is_set() && is_native(call) && !is_sparse(call);
  }
  WorkPointer build(const Call& call);
  // Whether a Work was built for the present membership. Needs the GIL.
  bool is_current(const Work& work) const { return work.belongs_to(*communicator_); }
  // Refuses the arguments that issuing the call would refuse.
  void check(const Call& call) const;

  // For what must read a tensor during its call: refuses one that is yet to be written.
  void check_readable(const at::Tensor& tensor);

  std::shared_ptr<Communicator> communicator() const;
  Membership membership() const;
  int size() const { return membership().size; }
  // A change of members calls these two. The first needs the GIL.
  void replace(std::shared_ptr<Communicator> communicator);
  void dispatch_with(std::shared_ptr<backends::Dispatcher> dispatcher);

  Duration timeout() const { return *timeout_; }
  void set_timeout(Duration timeout) { *timeout_ = timeout; }
  bool native_on_cpu() const { return native_on_cpu_; }
  Batches& batches() { return batches_; }
  // Closes this thread's batch, and starts what it has held back.
  c10::intrusive_ptr<c10d::Work> end_batch();
  const WorkCache& cache() const { return *cache_; }
  CallHook& hook() { return hook_; }

 private:
  bool is_native(const Call& call) const;
  static bool is_sparse(const Call& call);
  std::shared_ptr<backends::Dispatcher> dispatcher() const;
  // Makes `check_readable` refuse a sparse tensor until `operation` has replaced its values.
  void note_sparse_output(const at::Tensor& tensor, const std::shared_ptr<Operation>& operation);
  WorkPointer issue_sparse(const Call& call);
  WorkPointer dispatch(const Call& call);
  void launch_held();
  WorkPointer build(const Signature& signature, const CallOptions& options, Make make);
  WorkPointer reuse_or_build(const Call& call);
  WorkPointer submit(WorkPointer work, const CallOptions& options) {
    work->submit(options.timeout.value_or(timeout()));
    return batches_.note(std::move(work));
  }

  mutable std::mutex mutex_;
  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<backends::Dispatcher> dispatcher_;
  const std::shared_ptr<std::atomic<Duration>> timeout_;  // A Work may read it later.
  const Compression compression_;
  Batches batches_;
  CallHook hook_;
  std::shared_ptr<WorkCache> cache_ = std::make_shared<WorkCache>();  // The GIL guards it.
  std::multimap<const c10::TensorImpl*, std::weak_ptr<Operation>> sparse_outputs_;
  size_t sparse_outputs_to_prune_at_ = 0;
  std::atomic<bool> native_on_cpu_ = true;
  std::atomic<bool> has_dispatched_ = false;
};

inline bool Session::is_native(const Call& call) const {
  const at::Tensor* first = call.first_tensor();
  if (first != nullptr) return first->is_cpu() && native_on_cpu_;
  // A barrier also waits for the collectives that are pending on other backends.
  return call.signature.kind != CallKind::kBarrier || !has_dispatched_ ||
         dispatcher()->table().unfinished() == 0;
}

inline bool Session::is_sparse(const Call& call) {
  const at::TensorList outputs = call.first.outputs;
  return call.signature.kind == CallKind::kAllreduce && outputs.size() == 1 &&
         outputs[0].is_sparse();
}

[[gnu::always_inline]] inline WorkPointer Session::reuse_or_build(const Call& call) {
  if (WorkPointer work = cache_->take(call)) return work;
  std::weak_ptr<WorkCache> cache = cache_;  // During the call, the membership may change.
  WorkPointer work = build(call);
  work->keep_for(std::move(cache));
  return work;
}

[[gnu::always_inline]] inline WorkPointer Session::issue_cached(const Call& call) {
  return is_direct(call) ? submit(reuse_or_build(call), call.options) : issue(call);
}

}  // namespace pgsdk
