#include "torch/backends/make_adapter.h"

#include <torch/csrc/utils/pybind.h>

#include "pgsdk/backend.h"
#include "torch/backends/c10d.h"
#include "torch/backends/nccl.h"
#include "torch/tensors/tensors.h"

namespace py = pybind11;

namespace pgsdk::backends {
namespace {

// Both kinds of plug-in take the same arguments. `to` converts a tensor, a list or an op.
template <typename Convert, typename Invoke>
bool with_arguments(const Step& step, const Convert& to, const Invoke& invoke) {
  using plugin::Backend;
  const Side& output = step.output;
  const Side& input = step.input;
  switch (step.kind) {
    case CallKind::kAllreduce:
      return invoke(&Backend::allreduce, to(output.whole), to(step.op));
    case CallKind::kBroadcast:
      return invoke(&Backend::broadcast, to(output.whole), step.root());
    case CallKind::kReduce:
      return invoke(&Backend::reduce, to(output.whole), step.root(), to(step.op));
    case CallKind::kAllgather:
      return invoke(&Backend::allgather, to(output.pieces), to(input.whole));
    case CallKind::kReduceScatter:
      return invoke(&Backend::reduce_scatter, to(output.whole), to(input.pieces), to(step.op));
    case CallKind::kGather:
      return invoke(&Backend::gather, to(output.pieces), to(input.whole), step.root());
    case CallKind::kScatter:
      return invoke(&Backend::scatter, to(output.whole), to(input.pieces), step.root());
    case CallKind::kAlltoall:
      return invoke(&Backend::alltoall, to(output.pieces), to(input.pieces));
    case CallKind::kSend:
      return invoke(&Backend::send, to(input.whole), step.root());
    case CallKind::kRecv:
      return invoke(&Backend::recv, to(output.whole), step.root());
    default:
      return false;
  }
}

class PythonAdapter final : public Adapter {
 public:
  explicit PythonAdapter(const py::object& made) : Adapter(made) {}

  bool run(const Step& step) override {
    return with_arguments(step, ToPython(), [&](auto /*method*/, const auto&... arguments) {
      const auto truth = [](const py::object& result) { return result.cast<bool>(); };
      return made().call("perform", truth, name_of(step.kind), arguments...);
    });
  }

 private:
  struct ToPython {
    std::string operator()(ReduceOp op) const { return std::string(name_of(op)); }
    at::Tensor operator()(const at::Tensor& tensor) const { return tensor; }
    TensorVector operator()(const TensorVector& tensors) const { return tensors; }
  };
};

class PluginAdapter final : public Adapter {
 public:
  PluginAdapter(const py::object& made, const py::capsule& capsule)
      : Adapter(made), backend_(capsule.get_pointer<plugin::Backend>()) {}

  bool run(const Step& step) override {
    return with_arguments(step, ToBuffers(), [&](auto method, const auto&... arguments) {
      return (backend_->*method)(arguments...);
    });
  }

 private:
  struct ToBuffers {
    plugin::Op operator()(ReduceOp op) const {
      static_assert(static_cast<int>(plugin::Op::kBxor) == static_cast<int>(ReduceOp::kBxor));
      return static_cast<plugin::Op>(op);
    }

    plugin::Buffer operator()(const at::Tensor& tensor) const {
      // NOLINTNEXTLINE(*-stringview-data-usage): it views a whole std::string
      const char* dtype = dtype_of(tensor.scalar_type()).name.data();
      return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes(),
              static_cast<size_t>(tensor.numel()), dtype};
    }

    std::vector<plugin::Buffer> operator()(const TensorVector& tensors) const {
      std::vector<plugin::Buffer> buffers(tensors.size());
      std::ranges::transform(tensors, buffers.begin(), *this);
      return buffers;
    }
  };

  void interrupt() override { backend_->abort(); }

  plugin::Backend* backend_;  // Owned by the capsule.
};

}  // namespace

std::shared_ptr<Adapter> make_adapter(const py::object& made) {
  const py::object backend = made.attr("backend");
  if (py::isinstance<py::capsule>(backend)) return std::make_shared<PluginAdapter>(made, backend);
  if (made.attr("is_nccl").cast<bool>()) return nccl_adapter(made, backend);
  if (std::shared_ptr<Adapter> adapter = c10d_adapter(made, backend)) return adapter;
  return std::make_shared<PythonAdapter>(made);
}

}  // namespace pgsdk::backends
