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
  // For the library's own CPU tensors, whatever the group's backends are.
  WorkPointer issue_natively(const Call& call);
  // For an operation that the caller puts together: a vote, or one that carries objects.
  using Make = c10::function_ref<std::shared_ptr<Operation>(Membership, Tensors&)>;
  WorkPointer issue(const Signature& signature, const CallOptions& options, Make make);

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
  WorkPointer submit_natively(const Call& call);
  WorkPointer submit(const Signature& signature, const CallOptions& options, Make make);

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

[[gnu::always_inline]] inline WorkPointer Session::issue_cached(const Call& call) {
  if (hook_.is_set() || !is_native(call)) return issue(call);
  if (WorkPointer work = cache_->take(call)) {
    work->submit(call.options.timeout.value_or(timeout()));
    return batches_.note(std::move(work));
  }
  std::weak_ptr<WorkCache> cache = cache_;  // During the call, the membership may change.
  WorkPointer work = is_sparse(call) ? issue_sparse(call) : submit_natively(call);
  work->keep_for(std::move(cache));
  return work;
}

}  // namespace pgsdk
