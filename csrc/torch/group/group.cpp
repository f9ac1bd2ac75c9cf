#include "torch/group/group.h"

#include <ATen/ops/scalar_tensor.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <vector>

#include "torch/group/call_forms.h"
#include "torch/tensors/shared_tensors.h"
#include "torch/util/py_handle.h"

namespace pgsdk {
namespace {

constexpr const char* kBackendName = "pgsdk";

using enum CallKind;
using Result = c10::intrusive_ptr<c10d::Work>;

CallOptions as_in_torch(std::optional<Duration> timeout = std::nullopt) {
  CallOptions options(timeout);
  options.timed_as_in_torch = true;
  return options;
}

template <typename Options>
CallOptions converted(const Options& options, const Staged* staged = nullptr) {
  CallOptions ours = as_in_torch(timeout_from_torch(options.timeout));
  ours.staged = staged;
  return ours;
}

// Turns torch's reduce op into one of ours, and the factor of PREMUL_SUM.
class Reduction {
 public:
  Reduction(const c10d::ReduceOp& given, at::TensorList tensors) {
    if (given.op_ != c10d::ReduceOp::PREMUL_SUM) {
      op = reduce_op_from_torch(given);
      return;
    }
    const auto* more = static_cast<const c10d::NCCLPreMulSumSupplement*>(given.supplement_.get());
    if (more == nullptr) refuse("PREMUL_SUM has no factor.");
    if (!std::ranges::all_of(tensors, &at::Tensor::is_floating_point)) {
      refuse("PREMUL_SUM needs floating-point tensors.");
    }
    factor_ = more->tensor_factor.defined() ? more->tensor_factor.detach().reshape({})
                                            : at::scalar_tensor(more->double_factor, at::kDouble);
  }

  CallOptions scaling(CallOptions options) const {
    if (factor_.defined()) options.factor = &factor_;
    return options;
  }

  ReduceOp op = ReduceOp::kSum;

 private:
  at::Tensor factor_;
};

void check_paired(size_t outputs, size_t inputs) {
  if (outputs == inputs && inputs > 0) return;
  refuse("expected as many outputs as inputs, and at least one; got " + std::to_string(outputs) +
         " and " + std::to_string(inputs) + ".");
}

// A list of one tensor would otherwise be taken for a single tensor with a piece for each rank.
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
  NativeBackend(std::shared_ptr<Session> session, Owner owner,
                std::unique_ptr<PyHandle> kept = nullptr)
      : Backend(session->membership().rank, session->size()),
        session_(std::move(session)),
        owner_(std::move(owner)),
        kept_(std::move(kept)) {}

  c10::intrusive_ptr<c10d::Backend> keeping(const pybind11::object& group) const {
    return c10::make_intrusive<NativeBackend>(session_, owner_, std::make_unique<PyHandle>(group));
  }

  // NOLINTNEXTLINE(*-const-return-type): torch's signature
  const std::string getBackendName() const override { return kBackendName; }
  void abort() override { call_owner<void>("abort"); }
  void shutdown() override { call_owner<void>("close"); }

  void follow_membership() {
#ifdef C10D_BACKEND_HAS_RECONFIGURE  // In older torch, these are constants.
    rank_ = session_->membership().rank;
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
    if (std::ranges::count(ranks, session_->membership().rank) == 0) return nullptr;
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
    const pybind11::object group = subgroup({session_->membership().rank}, *options);
    group.attr("reconfigure")(own, rank, size);
    return Group::as_backend(group);
  }

  void enableCollectivesTiming() override {}  // The flight recorder times every operation.

  void setTimeout(std::chrono::milliseconds timeout) override {
    const std::optional<Duration> checked = timeout_from_torch(timeout);
    if (!checked) refuse("timeout must be above zero.");
    session_->set_timeout(*checked);
  }

  Result barrier(const c10d::BarrierOptions& options) override {
    return session_->issue({{kBarrier}, {}, {}, converted(options)});
  }

  // An overdue barrier names the missing ranks, on every rank.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    barrier(options)->wait();
  }

  void setSequenceNumberForGroup() override {}  // All ranks count from zero.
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
  Result endCoalescing() override { return session_->end_batch(); }

  c10d::ErrorType getError() override {
    const SharedFailure failure = session_->communicator()->failure();
    if (!failure) return c10d::ErrorType::SUCCESS;
    return failure->cause() == Cause::kDeadline ? c10d::ErrorType::TIMEOUT
                                                : c10d::ErrorType::COMM_ERROR;
  }

  Result allreduce(TensorVector& tensors, const c10d::AllreduceOptions& options) override {
    const Reduction how(options.reduceOp, tensors);
    return allreduce_copies(tensors, how.op, [&](at::TensorList given, const Staged* staged) {
      return session_->issue(
          {{kAllreduce, how.op}, given, {}, how.scaling(converted(options, staged))});
    });
  }

  Result allreduce_coalesced(TensorVector& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override {
    const Reduction how(options.reduceOp, tensors);
    return allreduce_overlapping(
        *session_, tensors, [&](at::TensorList given, const Staged* staged) {
          return session_->issue(
              {{kAllreduce, how.op}, given, {}, how.scaling(converted(options, staged))});
        });
  }

  Result allreduce_sparse(TensorVector& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  Result broadcast(TensorVector& tensors, const c10d::BroadcastOptions& options) override {
    return broadcast_copies(
        tensors, options.rootTensor, [&](at::TensorList given, const Staged* staged) {
          return session_->issue({{.kind = kBroadcast, .peer = options.rootRank},
                                  given,
                                  {},
                                  converted(options, staged)});
        });
  }

  Result reduce(TensorVector& tensors, const c10d::ReduceOptions& options) override {
    if (tensors.size() > 1) {
      refuse("with torch's options, reduce takes one tensor. Leave them out to fuse several.");
    }
    check_root_tensor(tensors, options.rootTensor);
    const Signature signature{kReduce, reduce_op_from_torch(options.reduceOp), options.rootRank};
    return session_->issue({signature, tensors, {}, converted(options)});
  }

  Result allgather(std::vector<TensorVector>& outputs, TensorVector& inputs,
                   const c10d::AllgatherOptions& options) override {
    const int size = session_->size();
    const size_t count = inputs.size();
    const auto holds_all = [&](const TensorVector& list) { return list.size() == count * size; };
    if (count < 2 || outputs.size() != count || !std::ranges::all_of(outputs, holds_all)) {
      return gather_to_all(as_lists(outputs, size), inputs, options);
    }
    // Each list gets all the inputs of each rank in turn.
    std::vector<TensorVector> wides(count * count);
    TensorVector repeated;
    for (size_t list = 0; list < count; ++list) {
      repeated.insert(repeated.end(), inputs.begin(), inputs.end());
      for (size_t i = 0; i < outputs[list].size(); ++i) {
        wides[(list * count) + (i % count)].push_back(outputs[list][i]);
      }
    }
    return gather_to_all(as_lists(wides, size), repeated, options);
  }

  Result _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    return gather_to_all({at::TensorList(output)}, input, options);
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
    return gather_to_all(as_lists(by_input, session_->size()), inputs, options);
  }

  Result allgather_into_tensor_coalesced(TensorVector& outputs, TensorVector& inputs,
                                         const c10d::AllgatherOptions& options) override {
    return gather_to_all(each_alone(outputs), inputs, options);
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
    SeparateInputs separate(*session_);
    const at::Tensor& input = separate.of_gather(inputs[0], wide)[0];
    return session_->issue({{.kind = kGather, .peer = options.rootRank},
                            wide,
                            input,
                            converted(options, separate.staged())});
  }

  Result scatter(TensorVector& outputs, std::vector<TensorVector>& inputs,
                 const c10d::ScatterOptions& options) override {
    at::TensorList wide = root_list(inputs, outputs, session_->size());
    SeparateInputs separate(*session_);
    wide = separate.of_scatter(wide, outputs[0]);
    return session_->issue({{.kind = kScatter, .peer = options.rootRank},
                            outputs,
                            wide,
                            converted(options, separate.staged())});
  }

  Result alltoall(TensorVector& outputs, TensorVector& inputs,
                  const c10d::AllToAllOptions& options) override {
    SeparateInputs separate(*session_);
    const at::TensorList read = separate.of(inputs, outputs);
    return session_->issue({{kAlltoall}, outputs, read, converted(options, separate.staged())});
  }

  Result alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                       std::vector<int64_t>& input_splits,
                       const c10d::AllToAllOptions& options) override {
    SeparateInputs separate(*session_);
    const at::Tensor& read = separate.of(input, output)[0];
    Call call({kAlltoall}, output, read, converted(options, separate.staged()));
    call.splits = {output_splits, input_splits};
    return session_->issue(call);
  }

  Result send(TensorVector& tensors, int dst, int tag) override {
    return session_->issue({{.kind = kSend, .peer = dst, .tag = tag}, {}, tensors, as_in_torch()});
  }

  Result recv(TensorVector& tensors, int src, int tag) override {
    return session_->issue({{.kind = kRecv, .peer = src, .tag = tag}, tensors, {}, as_in_torch()});
  }

  Result recvAnysource(TensorVector& tensors, int tag) override {
    return session_->issue({{.kind = kRecv, .tag = tag}, tensors, {}, as_in_torch()});
  }

 private:
  Result gather_to_all(c10::ArrayRef<at::TensorList> wides, at::TensorList inputs,
                       const c10d::AllgatherOptions& options) {
    check_paired(wides.size(), inputs.size());
    SeparateInputs separate(*session_);
    std::vector<Call::Part> parts(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) {
      parts[i] = {wides[i], separate.of_gather(inputs[i], wides[i])};
    }
    return session_->issue({{kAllgather}, parts, converted(options, separate.staged())});
  }

  Result reduce_and_scatter(at::TensorList outputs, c10::ArrayRef<at::TensorList> wides,
                            const c10d::ReduceScatterOptions& options) {
    check_paired(outputs.size(), wides.size());
    SeparateInputs separate(*session_);
    std::vector<Call::Part> parts(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      parts[i] = {outputs[i], separate.of_scatter(wides[i], outputs[i])};
    }
    const Reduction how(options.reduceOp, outputs);
    return session_->issue(
        {{kReduceScatter, how.op}, parts, how.scaling(converted(options, separate.staged()))});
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
  // It keeps the owner alive, unless the owner holds this backend.
  std::unique_ptr<PyHandle> kept_;
};

}  // namespace

Group::Group(c10::intrusive_ptr<c10d::Store> store, std::shared_ptr<Session> session, Owner owner)
    : ProcessGroup(std::move(store), session->membership().rank, session->size()),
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

void Group::bind_backend(pybind11::handle group_class) {
  pybind11::class_<NativeBackend, c10d::Backend, c10::intrusive_ptr<NativeBackend>>(group_class,
                                                                                    "_Backend")
      .def("_set_default_timeout", &NativeBackend::setTimeout)
      .def_property_readonly("options", &NativeBackend::getBackendOptions);
  group_class.attr("_as_backend") =
      pybind11::cpp_function(&as_backend, pybind11::is_method(group_class));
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
