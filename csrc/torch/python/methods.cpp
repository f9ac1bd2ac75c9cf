#include "torch/python/methods.h"

#include <torch/csrc/utils/pybind.h>

#include <array>
#include <optional>

#include "torch/group/group.h"
#include "torch/group/prepared_call.h"
#include "torch/python/arguments.h"
#include "torch/python/objects.h"
#include "torch/python/work_object.h"

namespace py = pybind11;

namespace pgsdk {
namespace {

using enum CallKind;

// One tensor, or a list with an entry for each rank.
Arguments::TensorList wide(const auto& session, const Arguments& in, size_t index) {
  Arguments::TensorList side = in.tensors(index);
  if (in.is_list(index)) check_one_for_each_rank(in.name(index), side.list.size(), session.size());
  return side;
}

// Each method issues its call on a `Session`, or gives it to a `PreparedCall` in that one's place.
// It issues nothing if it finds that the call is in torch's form after all.
struct Allreduce {
  static constexpr const char* kName = "allreduce";
  static constexpr std::array kArguments = {"tensor", "op", "timeout", "restore"};
  static constexpr const char* kDoc =
      R"doc(allreduce($self, /, tensor, op='sum', timeout=None, restore=False)
--

Reduces `tensor` over all ranks, in place. A list of tensors is one fused operation.
With `restore=True`, a failure leaves `tensor` as it was, at the cost of a copy.)doc";

  static WorkPointer call(auto& session, const Arguments& in) {
    const auto tensors = in.tensors(0);
    const ReduceOp op = in.op_for(1, tensors);
    Call call({kAllreduce, op}, tensors, {}, in.timeout(2));
    call.options.restore = in.given(3) && in.flag(3);
    return call.options.restore ? session.issue(call) : session.issue_cached(call);
  }
};

struct Broadcast {
  static constexpr const char* kName = "broadcast";
  static constexpr std::array kArguments = {"tensor", "root", "timeout"};
  static constexpr const char* kDoc = R"doc(broadcast($self, /, tensor, root, timeout=None)
--

Copies the root's `tensor`, or list of tensors, to every rank.)doc";

  static WorkPointer call(auto& session, const Arguments& in) {
    if (in.is_list(0) && in.raw(1) == nullptr) return {};
    const auto tensors = in.tensors(0);
    return session.issue_cached(
        {{.kind = kBroadcast, .peer = in.integer(1)}, tensors, {}, in.timeout(2)});
  }
};

struct Reduce {
  static constexpr const char* kName = "reduce";
  static constexpr std::array kArguments = {"tensor", "root", "op", "timeout"};
  static constexpr const char* kDoc = R"doc(reduce($self, /, tensor, root, op='sum', timeout=None)
--

Reduces `tensor`, or a list of tensors, into the root's. The other ranks' stay unchanged.)doc";

  static WorkPointer call(auto& session, const Arguments& in) {
    if (in.is_list(0) && in.raw(1) == nullptr) return {};
    const auto tensors = in.tensors(0);
    const int64_t root = in.integer(1);
    return session.issue_cached(
        {{kReduce, in.op_for(2, tensors), root}, tensors, {}, in.timeout(3)});
  }
};

struct Allgather {
  static constexpr const char* kName = "allgather";
  static constexpr std::array kArguments = {"output", "input", "timeout"};
  static constexpr const char* kDoc = R"doc(allgather($self, /, output, input, timeout=None)
--

Collects each rank's `input` in `output`: one tensor, or a list whose sizes may differ.)doc";

  static WorkPointer call(auto& session, const Arguments& in) {
    if (in.is_list(1)) return {};
    return session.issue_cached({{kAllgather}, wide(session, in, 0), in.tensor(1), in.timeout(2)});
  }
};

struct ReduceScatter {
  static constexpr const char* kName = "reduce_scatter";
  static constexpr std::array kArguments = {"output", "input", "op", "timeout"};
  static constexpr const char* kDoc =
      R"doc(reduce_scatter($self, /, output, input, op='sum', timeout=None)
--

Reduces `input`, one tensor or a list whose sizes may differ, and gives each rank its part.)doc";

  static WorkPointer call(auto& session, const Arguments& in) {
    if (in.is_list(0)) return {};
    const at::Tensor& output = in.tensor(0);
    const auto inputs = wide(session, in, 1);
    return session.issue_cached(
        {{kReduceScatter, in.op_for(2, output)}, output, inputs, in.timeout(3)});
  }
};

// Off the root, the list is None or empty.
Arguments::TensorList root_side(const auto& session, const Arguments& in, size_t index) {
  const bool absent = !in.given(index) || (in.is_list(index) && py::len(in.raw(index)) == 0);
  return absent ? Arguments::TensorList() : wide(session, in, index);
}

struct Gather {
  static constexpr const char* kName = "gather";
  static constexpr std::array kArguments = {"outputs", "input", "root", "timeout"};
  static constexpr const char* kDoc = R"doc(gather($self, /, outputs, input, root, timeout=None)
--

Collects each rank's `input` in the root's `outputs`. The other ranks pass None for it.)doc";

  static WorkPointer call(auto& session, const Arguments& in) {
    if (in.is_list(1)) return {};
    const auto outputs = root_side(session, in, 0);
    const at::Tensor& input = in.tensor(1);
    return session.issue({{.kind = kGather, .peer = in.integer(2)}, outputs, input, in.timeout(3)});
  }
};

struct Scatter {
  static constexpr const char* kName = "scatter";
  static constexpr std::array kArguments = {"output", "inputs", "root", "timeout"};
  static constexpr const char* kDoc = R"doc(scatter($self, /, output, inputs, root, timeout=None)
--

Gives each rank its entry of the root's `inputs`. The other ranks pass None for it.)doc";

  static WorkPointer call(auto& session, const Arguments& in) {
    if (in.is_list(0)) return {};
    const at::Tensor& output = in.tensor(0);
    const auto inputs = root_side(session, in, 1);
    return session.issue(
        {{.kind = kScatter, .peer = in.integer(2)}, output, inputs, in.timeout(3)});
  }
};

struct Alltoall {
  static constexpr const char* kName = "alltoall";
  static constexpr std::array kArguments = {"output", "input", "output_splits", "input_splits",
                                            "timeout"};
  static constexpr const char* kDoc =
      R"doc(alltoall($self, /, output, input, output_splits=None, input_splits=None, timeout=None)
--

Sends each rank its part of `input`. Takes two lists, or two tensors that are cut along
their first dimension: by the splits, or else evenly.)doc";

  static WorkPointer call(auto& session, const Arguments& in) {
    if (!in.is_list(0) && !in.is_list(1)) {
      Call call{{kAlltoall}, in.tensor(0), in.tensor(1), in.timeout(4)};
      call.splits.emplace();
      if (!in.given(2) && !in.given(3)) return session.issue_cached(call);
      const std::vector<int64_t> output_splits = in.splits(2);
      const std::vector<int64_t> input_splits = in.splits(3);
      call.splits = {output_splits, input_splits};
      return session.issue(call);
    }
    if (in.is_timedelta(2)) return {};
    if (!in.is_list(0) || !in.is_list(1) || in.given(2) || in.given(3)) {
      refuse("pass two lists and no splits, or else two tensors.");
    }
    return session.issue({{kAlltoall}, in.tensors(0), in.tensors(1), in.timeout(4)});
  }
};

struct Barrier {
  static constexpr const char* kName = "barrier";
  static constexpr std::array kArguments = {"timeout"};
  static constexpr const char* kDoc = R"doc(barrier($self, /, timeout=None)
--

Finishes once every rank has called it, and this rank's earlier collectives have finished.)doc";

  static WorkPointer call(auto& session, const Arguments& in) {
    return session.issue_cached({{kBarrier}, {}, {}, in.timeout(0)});
  }
};

struct Agree {
  static constexpr const char* kName = "agree";
  static constexpr std::array kArguments = {"flag", "timeout"};
  static constexpr const char* kDoc = R"doc(agree($self, /, flag, timeout=None)
--

Gives every survivor the same AND of the flags, as `work.result()`. It works on a failed
group, and if ranks die meanwhile.)doc";

  static WorkPointer call(Session& session, const Arguments& in) {
    const bool flag = in.flag(0);
    return session.issue({kAgree}, in.timeout(1), [&](Membership membership, Tensors& kept) {
      auto vote = std::make_shared<Vote>(membership, false, flag);
      kept.vote = vote.get();
      return vote;
    });
  }
};

struct Send {
  static constexpr const char* kName = "send";
  static constexpr std::array kArguments = {"tensor", "dst", "tag", "timeout"};
  static constexpr const char* kDoc = R"doc(send($self, /, tensor, dst, tag=0, timeout=None)
--

Sends `tensor` to `dst`. Sends are ordered for each peer and tag, apart from collectives.)doc";

  static WorkPointer call(auto& session, const Arguments& in) {
    if (in.is_torch_transfer()) return {};
    const auto tensors = in.tensors(0);
    const int64_t dst = in.integer(1);
    const int64_t tag = in.optional_integer(2).value_or(0);
    return session.issue_cached(
        {{.kind = kSend, .peer = dst, .tag = tag}, {}, tensors, in.timeout(3)});
  }
};

struct Recv {
  static constexpr const char* kName = "recv";
  static constexpr std::array kArguments = {"tensor", "src", "tag", "timeout"};
  static constexpr const char* kDoc = R"doc(recv($self, /, tensor, src=None, tag=0, timeout=None)
--

Receives into `tensor` from `src`, or from any rank: `work.source_rank()` then says which.)doc";

  static WorkPointer call(auto& session, const Arguments& in) {
    if (in.is_torch_transfer()) return {};
    const auto tensors = in.tensors(0);
    const std::optional<int64_t> src = in.optional_integer(1);
    const int64_t tag = in.optional_integer(2).value_or(0);
    return session.issue_cached(
        {{.kind = kRecv, .peer = src, .tag = tag}, tensors, {}, in.timeout(3)});
  }
};

struct Sendrecv {
  static constexpr const char* kName = "sendrecv";
  static constexpr std::array kArguments = {"outgoing", "dst", "incoming", "src", "tag", "timeout"};
  static constexpr const char* kDoc =
      R"doc(sendrecv($self, /, outgoing, dst, incoming, src, tag=0, timeout=None)
--

A `send` and then a `recv`, with one Work that ends when both have. The two tensors may be
the same. `src` may be None, for any rank.)doc";

  static WorkPointer call(auto& session, const Arguments& in) {
    const at::Tensor& outgoing = in.tensor(0);
    const int64_t dst = in.integer(1);
    const at::Tensor& incoming = in.tensor(2);
    in.required(3);
    const std::optional<int64_t> src = in.optional_integer(3);
    const int64_t tag = in.optional_integer(4).value_or(0);
    const CallOptions options = in.timeout(5);
    return session.issue_pair({{.kind = kSend, .peer = dst, .tag = tag}, {}, outgoing, options},
                              {{.kind = kRecv, .peer = src, .tag = tag}, incoming, {}, options});
  }
};

template <typename Method>
constexpr bool kHasTorchForm =
    !std::is_base_of_v<ObjectMethod, Method> && !std::is_same_v<Method, Sendrecv>;

// Python has checked the type of `self`, as these are method descriptors.
template <typename T>
T& unwrap(PyObject* self) {
  auto* instance = reinterpret_cast<py::detail::instance*>(self);
  if (!instance->simple_layout) return py::handle(self).cast<T&>();
  if (!instance->simple_holder_constructed) refuse("the object has not been initialized.");
  return *static_cast<T*>(instance->simple_value_holder[0]);
}

template <typename Body>
PyObject* translating_errors(const Body& body) {
  try {
    return body().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception&) {
    py::detail::try_translate_exceptions();
  }
  return nullptr;
}

py::object call_torch_overload(const char* name, PyObject* self, PyObject* const* values,
                               Py_ssize_t positional, PyObject* keywords) {
  const py::handle super(reinterpret_cast<PyObject*>(&PySuper_Type));
  const py::object method = super(py::type::of<Group>(), py::handle(self)).attr(name);
  PyObject* work = PyObject_Vectorcall(method.ptr(), values, positional, keywords);
  if (work == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(work);
}

// torch's dispatcher has kernels for meta and fake tensors, which communicate nothing.
bool is_dry_run(const Group& group, const Arguments& in) {
  return in.has_no_data() && (in.is_list(0) || group.is_torchs()) &&
         std::ranges::none_of(group.getDeviceTypes(), &at::Device::is_meta);
}

template <typename Method>
PyObject* group_method(PyObject* self, PyObject* const* values, Py_ssize_t positional,
                       PyObject* keywords) {
  return translating_errors([&] {
    const Arguments arguments(Method::kName, Method::kArguments, values, positional, keywords);
    WorkPointer work;
    try {
      if (!kHasTorchForm<Method> || !arguments.in_torch_form()) {
        work = Method::call(unwrap<Group>(self).session(), arguments);
      }
    } catch (const Failure& failure) {
      if (failure.cause() != Cause::kUsage) throw;
      const bool for_torch = kHasTorchForm<Method> && is_dry_run(unwrap<Group>(self), arguments);
      if (!for_torch) refuse(std::string(Method::kName) + ": " + failure.what());
    }
    if (work) return new_work_object(std::move(work));
    return call_torch_overload(Method::kName, self, values, positional, keywords);
  });
}

// Returns false if `name` is another method's.
template <typename Method>
bool prepare_as(std::string_view name, PreparedCall& prepared, PyObject* const* values,
                Py_ssize_t positional, PyObject* keywords) {
  if (name != Method::kName) return false;
  const Arguments arguments(Method::kName, Method::kArguments, values, positional, keywords);
  try {
    if (!kHasTorchForm<Method> || !arguments.in_torch_form()) Method::call(prepared, arguments);
    if (!prepared.check()) refuse("only pgsdk's call form can be prepared, and not torch's.");
  } catch (const Failure& failure) {
    if (failure.cause() != Cause::kUsage) throw;
    refuse(std::string(Method::kName) + ": " + failure.what());
  }
  return true;
}

template <typename... Methods>
PyObject* prepare_method(PyObject* self, PyObject* const* values, Py_ssize_t positional,
                         PyObject* keywords) {
  return translating_errors([&] {
    const std::shared_ptr<Session>& session = unwrap<Group>(self).shared_session();
    session->communicator()->check_process();
    PreparedCall prepared(session);
    const py::handle method = positional > 0 ? values[0] : Py_None;
    const bool own = py::getattr(method, "__self__", py::none()).is(py::handle(self));
    // A subclass's own method would be bypassed.
    const std::string name =
        own && PyCFunction_Check(method.ptr()) ? method.attr("__name__").cast<std::string>() : "";
    if (!(prepare_as<Methods>(name, prepared, values + 1, positional - 1, keywords) || ...)) {
      refuse(
          "prepare: the first argument must be one of this group's own operations on tensors, "
          "as in pg.prepare(pg.allreduce, tensor).");
    }
    return py::cast(std::move(prepared));
  });
}

template <bool kWaits>
PyObject* prepared_method(PyObject* self, PyObject* /*unused*/) {
  return translating_errors([&]() -> py::object {
    auto& prepared = unwrap<PreparedCall>(self);
    try {
      if (!kWaits) return new_work_object(prepared.start());
      prepared.run();
      return py::none();
    } catch (const Failure& failure) {
      if (failure.cause() != Cause::kUsage) throw;
      refuse("the prepared " + std::string(prepared.name()) + ": " + failure.what());
    }
  });
}

PyObject* wait_method(PyObject* self, PyObject* const* values, Py_ssize_t positional,
                      PyObject* keywords) {
  return translating_errors([&] {
    if (positional == 0 && keywords == nullptr) {
      unwrap<Work>(self).finish_within(std::nullopt);
      return py::bool_(true);
    }
    static constexpr std::array kArguments = {"timeout"};
    const Arguments in("wait", kArguments, values, positional, keywords);
    // To torch, a timedelta of zero means no timeout.
    const bool unlimited = in.is_timedelta(0) && PyObject_Not(in.raw(0)) == 1;
    unwrap<Work>(self).finish_within(unlimited ? std::nullopt : in.timeout(0));
    return py::bool_(true);
  });
}

template <auto kFunction>
void add_method(py::handle type, const char* name, const char* doc,
                int flags = METH_FASTCALL | METH_KEYWORDS) {
  static PyMethodDef definition = {
      name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(kFunction)), flags, doc};
  PyObject* method = PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &definition);
  if (method == nullptr) throw py::error_already_set();
  type.attr(name) = py::reinterpret_steal<py::object>(method);
}

template <typename... Methods>
void add_each(py::handle type) {
  (add_method<group_method<Methods>>(type, Methods::kName, Methods::kDoc), ...);
}

}  // namespace

void add_group_methods(py::handle group_class) {
  add_each<Allreduce, Broadcast, Reduce, Allgather, ReduceScatter, Gather, Scatter, Alltoall,
           Barrier, Agree, Send, Recv, Sendrecv>(group_class);
  add_method<prepare_method<Allreduce, Broadcast, Reduce, Allgather, ReduceScatter, Gather, Scatter,
                            Alltoall, Barrier, Send, Recv, Sendrecv>>(
      group_class, "prepare", R"doc(prepare($self, operation, /, *args, **kwargs)
--

Checks and plans `operation(*args, **kwargs)` once, as in `pg.prepare(pg.allreduce, grads)`.
It sends nothing, and only this rank need call it.)doc");
  Group::bind_backend(group_class);
  add_each<BroadcastObject, AllgatherObject, SendObject, RecvObject>(group_class);
}

void add_prepared_methods(py::handle prepared_class) {
  add_method<prepared_method<true>>(prepared_class, "run", R"doc(run($self, /)
--

Issues the call, waits until it has ended, and raises its error.)doc",
                                    METH_NOARGS);
  add_method<prepared_method<false>>(prepared_class, "start", R"doc(start($self, /)
--

Issues the call, and returns its Work.)doc",
                                     METH_NOARGS);
}

void add_work_methods(py::handle work_class) {
  shorten_work_objects(work_class);
  add_method<wait_method>(work_class, "wait", R"doc(wait($self, /, timeout=None)
--

Blocks until the operation has ended, and raises its error. Running out of time fails the
group, except that a recv which nothing has matched is just withdrawn.)doc");
}

py::object python_error(const Failure& failure) {
  static constexpr std::array kClasses = {"UsageError",    "MismatchError", "PeerError",
                                          "DeadlineError", "AbortedError",  "ClosedError"};
  const py::object message = py::bytes(failure.what()).attr("decode")("utf-8", "replace");
  return py::module_::import("pgsdk._common.errors")
      .attr(kClasses.at(static_cast<size_t>(failure.cause())))(message, failure.ranks());
}

}  // namespace pgsdk
