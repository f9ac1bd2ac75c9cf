#include "torch/group.h"

#include <ATen/ops/scalar_tensor.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <vector>

#include "torch/held.h"
#include "torch/shared_tensors.h"

namespace pgsdk {
namespace {

constexpr const char* kBackendName = "pgsdk";

using TensorVector = std::vector<at::Tensor>;
using Result = c10::intrusive_ptr<c10d::Work>;

template <typename Options>
CallOptions timeout_of(const Options& options) {
  return timeout_from_torch(options.timeout);
}

template <typename Options>
ReduceOp op_of(const Options& options) {
  return reduce_op_from_torch(options.reduceOp);
}

bool premultiplies(const c10d::ReduceOp& op) { return op.op_ == c10d::ReduceOp::PREMUL_SUM; }

// What PREMUL_SUM multiplies these tensors by.
at::Tensor factor_for(at::TensorList tensors, const c10d::ReduceOp& op) {
  const auto* factor = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (factor == nullptr) refuse("PREMUL_SUM has no factor.");
  if (!std::ranges::all_of(tensors, &at::Tensor::is_floating_point)) {
    refuse("PREMUL_SUM needs floating-point tensors.");
  }
  if (factor->tensor_factor.defined()) return factor->tensor_factor.detach().reshape({});
  return at::scalar_tensor(factor->double_factor, at::kDouble);
}

// A list of one tensor would otherwise be taken for a wide tensor, and cut up.
void check_by_rank(const std::vector<TensorVector>& lists, int size) {
  for (const TensorVector& list : lists) {
    check_one_for_each_rank("a list of tensors", list.size(), size);
  }
}

std::vector<at::TensorList> as_lists(const std::vector<TensorVector>& lists, int size) {
  check_by_rank(lists, size);
  return {lists.begin(), lists.end()};
}

std::vector<at::TensorList> each_alone(const TensorVector& tensors) {
  return {tensors.begin(), tensors.end()};
}

// torch passes no list at all off the root.
at::TensorList root_list(const std::vector<TensorVector>& lists, const TensorVector& own,
                         int size) {
  if (lists.size() > 1 || own.size() != 1) refuse("expected one tensor, and at most one list.");
  if (lists.empty() || lists[0].empty()) return {};
  check_by_rank(lists, size);
  return lists[0];
}

class NativeBackend final : public c10d::Backend {
 public:
  NativeBackend(std::shared_ptr<Session> session, Owner owner, std::unique_ptr<Held> kept = nullptr)
      : Backend(session->place().rank, session->size()),
        session_(std::move(session)),
        owner_(std::move(owner)),
        kept_(std::move(kept)) {}

  c10::intrusive_ptr<c10d::Backend> keeping(const pybind11::object& group) const {
    return c10::make_intrusive<NativeBackend>(session_, owner_, std::make_unique<Held>(group));
  }

  // NOLINTNEXTLINE(*-const-return-type): torch's signature
  const std::string getBackendName() const override { return kBackendName; }
  void abort() override { call_owner<void>("abort"); }
  void shutdown() override { call_owner<void>("close"); }

  void follow_membership() {
#ifdef C10D_BACKEND_HAS_RECONFIGURE  // before it, these were constants
    rank_ = session_->place().rank;
    size_ = session_->size();
#endif
  }

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }

  c10d::ReconfigureHandle get_reconfigure_handle() const override {
    return call_owner<std::string>("_reconfigure_handle");
  }

  Result reconfigure(const c10d::ReconfigureOptions& options) override {
    return call_owner<Result>("reconfigure", options);
  }
#endif

  bool supportsSplitting() const override { return true; }

  c10::intrusive_ptr<Options> getBackendOptions() override {
    return c10::make_intrusive<Options>(
        kBackendName, std::chrono::ceil<std::chrono::milliseconds>(session_->timeout()));
  }

  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    if (std::ranges::count(ranks, session_->place().rank) == 0) return nullptr;
    const pybind11::gil_scoped_acquire gil;
    return Group::as_backend(subgroup(ranks, *options));
  }

  c10::intrusive_ptr<c10d::Backend> merge(const c10::intrusive_ptr<c10d::Store>& store,
                                          const c10::intrusive_ptr<Options>& options,
                                          const int& rank, const int& size) override {
    // torch asks once for each device type, with the same store.
    const int64_t serial = store->add("pgsdk.merges." + std::to_string(rank), 1);
    const auto own =
        c10::make_intrusive<c10d::PrefixStore>("torch merge " + std::to_string(serial), store);
    const pybind11::gil_scoped_acquire gil;
    const pybind11::object group = subgroup({session_->place().rank}, *options);
    group.attr("reconfigure")(own, rank, size);
    return Group::as_backend(group);
  }

  void enableCollectivesTiming() override {}  // the journal times every operation

  void setTimeout(std::chrono::milliseconds timeout) override {
    const std::optional<Duration> checked = timeout_from_torch(timeout);
    if (!checked) refuse("timeout must be above zero.");
    session_->set_timeout(*checked);
  }

  Result barrier(const c10d::BarrierOptions& options) override {
    return session_->barrier(timeout_of(options));
  }

  // An overdue barrier names the missing ranks, on every rank.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    barrier(options)->wait();
  }

  void setSequenceNumberForGroup() override {}  // all ranks count from zero
  uint64_t getSequenceNumberForGroup() override { return session_->communicator()->issued(); }

  // A CPU tensor's device has no index.
  bool supportsTensorAlloc(c10::DeviceIndex index) override {
    return index < 0 && session_->native_on_cpu();
  }

  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    if (!options.device().is_cpu()) return at::empty({size}, options);
    return shared_empty(*session_->communicator(), {size}, options.dtype().toScalarType());
  }

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { session_->batches().open(); }
  Result endCoalescing() override { return session_->batches().close(); }

  c10d::ErrorType getError() override {
    const SharedFailure failure = session_->communicator()->failure();
    if (!failure) return c10d::ErrorType::SUCCESS;
    return failure->cause() == Cause::kDeadline ? c10d::ErrorType::TIMEOUT
                                                : c10d::ErrorType::COMM_ERROR;
  }

  Result allreduce(TensorVector& tensors, const c10d::AllreduceOptions& options) override {
    if (premultiplies(options.reduceOp)) {
      const at::Tensor factor = factor_for(tensors, options.reduceOp);
      CallOptions scaled = timeout_of(options);
      scaled.factor = &factor;
      return session_->allreduce(tensors, ReduceOp::kSum, scaled);
    }
    return session_->allreduce(tensors, op_of(options), timeout_of(options));
  }

  Result allreduce_coalesced(TensorVector& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  Result allreduce_sparse(TensorVector& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  Result broadcast(TensorVector& tensors, const c10d::BroadcastOptions& options) override {
    return session_->broadcast(tensors, options.rootRank, timeout_of(options));
  }

  Result reduce(TensorVector& tensors, const c10d::ReduceOptions& options) override {
    return session_->reduce(tensors, options.rootRank, op_of(options), timeout_of(options));
  }

  Result allgather(std::vector<TensorVector>& outputs, TensorVector& inputs,
                   const c10d::AllgatherOptions& options) override {
    return session_->allgather(as_lists(outputs, session_->size()), inputs, timeout_of(options));
  }

  Result _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    return session_->allgather({at::TensorList(output)}, input, timeout_of(options));
  }

  // Here the outer list is by rank, and the inner one by input.
  Result allgather_coalesced(std::vector<TensorVector>& outputs, TensorVector& inputs,
                             const c10d::AllgatherOptions& options) override {
    std::vector<TensorVector> by_input(inputs.size());
    for (const TensorVector& of_rank : outputs) {
      if (of_rank.size() != inputs.size())
        refuse("each output list needs a tensor for each input.");
      for (size_t i = 0; i < inputs.size(); ++i) by_input[i].push_back(of_rank[i]);
    }
    return allgather(by_input, inputs, options);
  }

  Result allgather_into_tensor_coalesced(TensorVector& outputs, TensorVector& inputs,
                                         const c10d::AllgatherOptions& options) override {
    return session_->allgather(each_alone(outputs), inputs, timeout_of(options));
  }

  Result reduce_scatter(TensorVector& outputs, std::vector<TensorVector>& inputs,
                        const c10d::ReduceScatterOptions& options) override {
    return reduce_and_scatter(outputs, as_lists(inputs, session_->size()), options);
  }

  Result _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override {
    return reduce_and_scatter(output, {at::TensorList(input)}, options);
  }

  Result reduce_scatter_tensor_coalesced(TensorVector& outputs, TensorVector& inputs,
                                         const c10d::ReduceScatterOptions& options) override {
    return reduce_and_scatter(outputs, each_alone(inputs), options);
  }

  Result gather(std::vector<TensorVector>& outputs, TensorVector& inputs,
                const c10d::GatherOptions& options) override {
    const at::TensorList wide = root_list(outputs, inputs, session_->size());
    return session_->gather(wide, inputs[0], options.rootRank, timeout_of(options));
  }

  Result scatter(TensorVector& outputs, std::vector<TensorVector>& inputs,
                 const c10d::ScatterOptions& options) override {
    const at::TensorList wide = root_list(inputs, outputs, session_->size());
    return session_->scatter(outputs[0], wide, options.rootRank, timeout_of(options));
  }

  Result alltoall(TensorVector& outputs, TensorVector& inputs,
                  const c10d::AllToAllOptions& options) override {
    return session_->alltoall(outputs, inputs, timeout_of(options));
  }

  Result alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                       std::vector<int64_t>& input_splits,
                       const c10d::AllToAllOptions& options) override {
    return session_->alltoall(output, input, output_splits, input_splits, timeout_of(options));
  }

  Result send(TensorVector& tensors, int dst, int tag) override {
    return session_->send(tensors, dst, tag, {});
  }

  Result recv(TensorVector& tensors, int src, int tag) override {
    return session_->recv(tensors, src, tag, {});
  }

  Result recvAnysource(TensorVector& tensors, int tag) override {
    return session_->recv(tensors, std::nullopt, tag, {});
  }

 private:
  Result reduce_and_scatter(at::TensorList outputs, c10::ArrayRef<at::TensorList> wides,
                            const c10d::ReduceScatterOptions& options) {
    if (!premultiplies(options.reduceOp)) {
      return session_->reduce_scatter(outputs, wides, op_of(options), timeout_of(options));
    }
    const at::Tensor factor = factor_for(outputs, options.reduceOp);
    CallOptions scaled = timeout_of(options);
    scaled.factor = &factor;
    return session_->reduce_scatter(outputs, wides, ReduceOp::kSum, scaled);
  }

  // Needs the GIL.
  pybind11::object subgroup(const std::vector<int>& ranks, const Options& options) const {
    pybind11::object group = owner_("subgroup", pybind11::make_tuple(ranks));
    group.cast<Group&>().setTimeout(options.timeout);
    return group;
  }

  template <typename Value, typename... Values>
  Value call_owner(const char* method, const Values&... values) const {
    const pybind11::gil_scoped_acquire gil;
    return owner_(method, pybind11::make_tuple(values...)).template cast<Value>();
  }

  std::shared_ptr<Session> session_;
  Owner owner_;
  std::unique_ptr<Held> kept_;  // the owner, unless that is what holds this
};

}  // namespace

Group::Group(c10::intrusive_ptr<c10d::Store> store, std::shared_ptr<Session> session, Owner owner)
    : ProcessGroup(std::move(store), session->place().rank, session->size()),
      session_(std::move(session)) {
  const c10::intrusive_ptr<c10d::Backend> backend =
      c10::make_intrusive<NativeBackend>(session_, std::move(owner));
  setBackend(c10::DeviceType::CPU, BackendType::CUSTOM, backend);
  setDefaultBackend(BackendType::CUSTOM);
  // Unlisted devices reach the session too, which refuses them as it does in our own call form.
  for (int type = 0; type < c10::COMPILE_TIME_MAX_DEVICE_TYPES; ++type) {
    deviceTypeToBackend_[static_cast<c10::DeviceType>(type)] = backend;
  }
}

c10::intrusive_ptr<c10d::Backend> Group::as_backend(const pybind11::object& group) {
  return static_cast<NativeBackend&>(*group.cast<Group&>().getDefaultBackend()).keeping(group);
}

void Group::serve(const std::vector<std::string>& devices) {
  for (const std::string& device : devices) {
    setBackend(at::Device(device).type(), BackendType::CUSTOM, getDefaultBackend());
  }
}

void Group::follow_membership(c10::intrusive_ptr<c10d::Store> store) {
  store_ = std::move(store);
  static_cast<NativeBackend&>(*getDefaultBackend()).follow_membership();
}

// NOLINTNEXTLINE(*-const-return-type): torch's signature
const std::string Group::getBackendName() const { return kBackendName; }

}  // namespace pgsdk
