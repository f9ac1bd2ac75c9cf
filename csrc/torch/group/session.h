#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "core/engine/communicator.h"
#include "torch/backends/dispatcher.h"
#include "torch/group/gate.h"
#include "torch/util/call_options.h"
#include "torch/work/batch.h"
#include "torch/work/work.h"
#include "torch/work/work_cache.h"

namespace pgsdk {

ReduceOp reduce_op_from_torch(c10d::ReduceOp::RedOpType op);

// A group's operations on tensors, behind both our call form and torch's. Thread-safe.
class Session {
 public:
  using Options = const CallOptions&;
  using List = at::TensorList;
  using Splits = at::IntArrayRef;

  Session(std::shared_ptr<Communicator> communicator, Duration timeout, Compression compression)
      : communicator_(std::move(communicator)),
        timeout_(std::make_shared<std::atomic<Duration>>(timeout)),
        compression_(compression) {}

  std::shared_ptr<Communicator> communicator() const;
  // Needs the GIL.
  void replace(std::shared_ptr<Communicator> communicator);
  // Takes the tensors that are not for the native backend. One is needed for each membership.
  void dispatch_with(std::shared_ptr<backends::Dispatcher> dispatcher);
  Place place() const;
  int size() const { return place().size; }
  Duration timeout() const { return *timeout_; }
  void set_timeout(Duration timeout) { *timeout_ = timeout; }
  Batches& batches() { return batches_; }
  bool native_on_cpu() const { return native_on_cpu_; }
  Gate& gate() { return gate_; }

  WorkPointer barrier(Options options);
  WorkPointer agree(bool flag, Options options);
  WorkPointer allreduce(List tensors, ReduceOp op, Options options, bool restore = false);
  WorkPointer broadcast(List tensors, int64_t root, Options options);
  WorkPointer reduce(List tensors, int64_t root, ReduceOp op, Options options);
  // These two fuse as many operations as they get narrow tensors, each with its wide side.
  WorkPointer allgather(c10::ArrayRef<List> wides, List inputs, Options options);
  WorkPointer reduce_scatter(List outputs, c10::ArrayRef<List> wides, ReduceOp op, Options options);
  // For the library's own CPU tensors, whatever the group's backends are.
  WorkPointer allgather_natively(c10::ArrayRef<List> wides, List inputs, Options options);
  WorkPointer gather(List wide, const at::Tensor& input, int64_t root, Options options);
  WorkPointer scatter(const at::Tensor& output, List wide, int64_t root, Options options);
  WorkPointer alltoall(List outputs, List inputs, Options options);
  WorkPointer alltoall(const at::Tensor& output, const at::Tensor& input, Splits output_splits,
                       Splits input_splits, Options options);
  WorkPointer send(List tensors, int64_t dst, int64_t tag, Options options);
  WorkPointer recv(List tensors, std::optional<int64_t> src, int64_t tag, Options options);
  // For operations that are put together elsewhere.
  using Maker = c10::function_ref<std::shared_ptr<Operation>(Place, Tensors&)>;
  WorkPointer issue(c10d::OpType type, Options options, Maker make);
  // For what must read a tensor during its call: refuses one that is yet to be written.
  void check_readable(const at::Tensor& tensor);
  // Makes `check_readable` refuse a sparse tensor, which `operation` replaces the values of.
  void note_sparse_output(const at::Tensor& tensor, const std::shared_ptr<Operation>& operation);
  // Repeats an earlier call that was alike, or else calls `afresh`. Needs the GIL.
  template <typename Afresh>
  WorkPointer repeat(const Form& form, List outputs, List inputs, Options options,
                     const Afresh& afresh);

 private:
  template <typename Plan>
  WorkPointer collective(c10d::OpType type, Options options, const Plan& plan);
  template <typename Make>
  WorkPointer submit(c10d::OpType type, Options options, const Make& make);
  template <typename Make>
  WorkPointer submit_to(std::shared_ptr<Communicator> current, c10d::OpType type, Options options,
                        const Make& make);
  bool is_native(const at::Tensor& tensor) const { return tensor.is_cpu() && native_on_cpu_; }
  bool is_native(List tensors) const { return tensors.empty() || is_native(tensors[0]); }
  std::shared_ptr<backends::Dispatcher> dispatcher() const;
  std::optional<double> factor_in(Options options);
  WorkPointer dispatch(c10d::OpType type, Options options, backends::Call call);

  mutable std::mutex mutex_;
  std::shared_ptr<Communicator> communicator_;
  const std::shared_ptr<std::atomic<Duration>> timeout_;  // works may read it later
  const Compression compression_;
  Batches batches_;
  Gate gate_;
  std::shared_ptr<WorkCache> cache_ = std::make_shared<WorkCache>();  // the GIL guards it
  std::shared_ptr<backends::Dispatcher> dispatcher_;
  std::multimap<const c10::TensorImpl*, std::weak_ptr<Operation>> sparse_outputs_;
  size_t sparse_outputs_to_prune_at_ = 0;
  std::atomic<bool> native_on_cpu_ = true;
  std::atomic<bool> has_dispatched_ = false;
};

template <typename Afresh>
WorkPointer Session::repeat(const Form& form, List outputs, List inputs, Options options,
                            const Afresh& afresh) {
  if (gate_.is_kept() || options.timed_as_in_torch || !is_native(outputs) || !is_native(inputs))
    return afresh();
  if (WorkPointer work = cache_->take(form, outputs, inputs)) {
    work->submit(options.timeout.value_or(timeout()));
    return batches_.note(std::move(work));
  }
  std::weak_ptr<WorkCache> cache = cache_;  // now, as a hook may let the membership change
  WorkPointer work = afresh();
  work->keep_for(std::move(cache), form);
  return work;
}

}  // namespace pgsdk
