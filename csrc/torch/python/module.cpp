#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "core/transport/shm/shm_transport.h"
#include "core/transport/tcp/tcp_transport.h"
#include "torch/group/group.h"
#include "torch/group/prepared_call.h"
#include "torch/group/reshard.h"
#include "torch/python/arguments.h"
#include "torch/python/backend_binding.h"
#include "torch/python/bootstrap_binding.h"
#include "torch/python/inspection.h"
#include "torch/python/methods.h"
#include "torch/python/objects.h"
#include "torch/python/observer.h"
#include "torch/tensors/shared_tensors.h"

namespace py = pybind11;

namespace pgsdk {
namespace {

// pybind11 cannot hold a communicator itself, whose destructor is private.
struct CommunicatorHandle {
  std::shared_ptr<Communicator> communicator;
};

// A context manager. It is in C++ so that Ctrl-C cannot leave it half entered.
struct SharedAllocations {
  std::weak_ptr<RegionPool> pool;
  std::vector<std::weak_ptr<RegionPool>> outer;
};

// torch keeps a store's prefix protected, and has no getter for it.
struct PrefixAccess : c10d::PrefixStore {
  static constexpr auto kPrefix = &PrefixAccess::prefix_;
};

py::object error_or_none(const SharedFailure& failure) {
  return failure ? python_error(*failure) : py::none();
}

void translate(std::exception_ptr exception) {  // NOLINT(*-value-param): pybind11's signature
  try {
    if (exception) std::rethrow_exception(exception);
  } catch (const Failure& failure) {
    const py::object error = python_error(failure);
    PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  }
}

void bind_session(py::module_& module) {
  bind_bootstrap(module).def(
      "start", [](GroupBootstrap& self, Roster roster, std::tuple<bool, size_t> cores,
                  std::optional<double> silence) {
        const Liveness liveness =
            silence ? Liveness{duration_from_seconds(*silence), true} : Liveness{};
        const auto [oversubscribed, spare] = cores;
        return CommunicatorHandle{
            self.start(std::move(roster), Cores{oversubscribed, spare}, liveness)};
      });

  py::class_<SharedAllocations>(module, "SharedAllocations")
      .def("__enter__",
           [](SharedAllocations& self) { self.outer.push_back(allocate_from(self.pool)); })
      .def("__exit__", [](SharedAllocations& self, const py::args& /*error*/) {
        if (self.outer.empty()) refuse("this block has not been entered.");
        allocate_from(self.outer.back());
        self.outer.pop_back();
      });

  py::class_<CommunicatorHandle>(module, "Communicator")
      .def("failure",
           [](CommunicatorHandle& self) { return error_or_none(self.communicator->failure()); })
      // It releases the GIL, as failing an operation may restore its tensors.
      .def("abort",
           [](CommunicatorHandle& self, const std::string& how) {
             const WithoutGil released;
             self.communicator->abort(how);
           })
      .def("fail",
           [](CommunicatorHandle& self, uint8_t cause, const std::string& message,
              std::vector<int> ranks) {
             const WithoutGil released;
             self.communicator->fail({static_cast<Cause>(cause), message, std::move(ranks)},
                                     self.communicator->membership().epoch);
           })
      .def("issued", [](CommunicatorHandle& self) { return self.communicator->issued(); })
      .def("rank_and_size",
           [](CommunicatorHandle& self) {
             const Membership membership = self.communicator->membership();
             return std::pair(membership.rank, membership.size);
           })
      .def("empty_like",
           [](CommunicatorHandle& self, const at::Tensor& model) {
             return shared_empty(*self.communicator, model.sizes(), model.scalar_type());
           })
      .def(
          "shared_allocations",
          [](CommunicatorHandle& self) { return SharedAllocations{self.communicator->pool(), {}}; })
      .def("retire",
           [](CommunicatorHandle& self, const std::string& how) {
             const WithoutGil released;
             self.communicator->retire(how);
           })
      .def("enter_shrunk", [](CommunicatorHandle& self) { self.communicator->enter_shrunk(); })
      .def("vote_to_shrink",
           [](CommunicatorHandle& self, int minimum, double timeout) {
             const WithoutGil released;
             return self.communicator->vote_to_shrink(minimum, duration_from_seconds(timeout),
                                                      check_signals);
           })
      .def("close", [](CommunicatorHandle& self, std::optional<double> patience) {
        const WithoutGil released;
        self.communicator->close(
            patience ? std::optional(duration_from_seconds(*patience)) : std::nullopt,
            check_signals);
      });

  py::class_<Session, std::shared_ptr<Session>>(module, "Session")
      .def(py::init([](const CommunicatorHandle& connection, double timeout,
                       const std::optional<std::string>& form) {
        const Compression compression = !form             ? Compression::kNone
                                        : *form == "bf16" ? Compression::kBf16
                                                          : Compression::kInt8;
        return std::make_shared<Session>(connection.communicator, duration_from_seconds(timeout),
                                         compression);
      }))
      .def("replace",
           [](Session& self, const CommunicatorHandle& other) { self.replace(other.communicator); })
      .def_property(
          "call_hook", [](Session& self) { return self.hook().callback(); },
          [](Session& self, const py::object& callback) { self.hook().set_callback(callback); })
      .def("cache_hits", [](const Session& self) { return self.cache().hits(); })
      .def_property(
          "timeout",
          [](const Session& self) { return std::chrono::duration<double>(self.timeout()).count(); },
          [](Session& self, double timeout) { self.set_timeout(duration_from_seconds(timeout)); });
}

void bind_work(py::module_& module) {
  py::class_<Work, c10d::Work, WorkPointer> work(
      module, "Work", "An operation under way. It goes on whether or not anyone waits for it.");
  // torch binds these too, but with warnings, or with results that Python cannot take.
  work.def("is_success", &Work::isSuccess, "Whether the operation has ended without an error.")
      .def("source_rank", &Work::sourceRank, "The rank that a finished recv took its data from.")
      .def(
          "result",
          [](Work& self) {
            const std::vector<at::Tensor> outputs = self.result();
            if (self.builder() != nullptr && self.builder()->is_object()) {
              return py::reinterpret_borrow<py::object>(self.builder()->object().toPyObject());
            }
            return self.agreed() ? py::cast(self.agreed()) : py::cast(outputs);
          },
          "Waits, and returns the list of output tensors, the flag of an agree, or the object.")
      .def(
          "exception",
          [](Work& self) { return error_or_none(self.isCompleted() ? self.failure() : nullptr); },
          "The error that the operation ended with, or None. It does not wait.")
      .def("_cancel", &Work::cancel)
      .def("_release", &Work::release)
      .def("_call_at_end",
           [](Work& self, py::object callback) {
             self.watch()->addCallback([held = std::make_shared<PyHandle>(std::move(callback))](
                                           c10::ivalue::Future&) { held->call("__call__"); });
           })
      .def("__repr__", [](const Work& self) { return "<pgsdk.Work " + self.describe() + ">"; });
  add_work_methods(work);

  py::class_<PreparedCall> prepared(
      module, "PreparedCall",
      "A call that `prepare` has checked and planned. It keeps its tensors, and follows them if "
      "they move.");
  prepared.def("_builds", &PreparedCall::builds).def("__repr__", [](const PreparedCall& self) {
    return "<pgsdk.PreparedCall " + std::string(self.name()) + ">";
  });
  add_prepared_methods(prepared);
}

}  // namespace
}  // namespace pgsdk

PYBIND11_MODULE(_pgsdk_native, module) {
  using namespace pgsdk;
  py::register_exception_translator(translate);
  module.attr("PROTOCOL_VERSION") = kProtocolVersion;
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_STREAMS") = kMaxStreams;
  module.def("shm_segment_bytes", shm_segment_bytes);
  module.def("prefix_of", [](const c10d::PrefixStore& store) {
    return py::bytes(store.*PrefixAccess::kPrefix);
  });
  module.def("use_count",
             [](c10d::ProcessGroup* group) { return c10::raw::intrusive_ptr::use_count(group); });
  bind_inspection(module);
  bind_objects(module);
  bind_session(module);
  bind_work(module);
  bind_observer(module);
  backends::bind(module);
  py::class_<Group, c10d::ProcessGroup, c10::intrusive_ptr<Group>> group(module, "Group");
  group.def(py::init<c10::intrusive_ptr<c10d::Store>, std::shared_ptr<Session>, Owner>())
      .def("_serve", &Group::serve)
      .def("_allgather_natively",
           [](Group& self, const at::Tensor& output, const at::Tensor& input, double timeout) {
             const CallOptions options(duration_from_seconds(timeout));
             return self.session().issue_natively({{CallKind::kAllgather}, output, input, options});
           })
      .def("_reserve_for_reshard",
           [](Group& self, const TensorVector& targets, const TensorVector& sources, bool atomic,
              double timeout) {
             return reserve_for_reshard(self.session(), targets, sources, atomic,
                                        duration_from_seconds(timeout));
           })
      .def("_follow_membership", &Group::follow_membership);
  add_group_methods(group);
}
