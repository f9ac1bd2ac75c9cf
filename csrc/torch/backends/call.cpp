#include "torch/backends/call.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <set>

#include "torch/util/tensors.h"

namespace pgsdk::backends {
namespace {

// Ranks compare dtypes by name, and so compare devices too.
DType dtype_on_device(const at::Tensor& tensor) {
  DType dtype = dtype_of(tensor.scalar_type());
  if (tensor.is_cpu()) return dtype;
  struct Names {
    std::mutex mutex;
    std::set<std::string> known;
  };
  static Names& names = *new Names;  // never destroyed: threads may outlive the destructors
  const std::string device = c10::DeviceTypeName(tensor.device().type(), true);
  const std::scoped_lock lock(names.mutex);
  dtype.name = *names.known.insert(device + " " + std::string(dtype.name)).first;
  return dtype;
}

// Meta tensors have no addresses, so each of their storages gets a range that no memory has.
class Outlines {
 public:
  Array of(const at::Tensor& tensor, bool written = false) {
    Array array = outline_of(tensor);
    if (written && (tensor.is_conj() || tensor.is_neg())) refuse_unresolved_output();
    if (!tensor.is_meta() || array.bytes == 0) return array;
    const auto [entry, added] =
        numbers_.try_emplace(tensor.storage().unsafeGetStorageImpl(), numbers_.size());
    const uintptr_t address = kPastAllMemory + (entry->second << kStorageBits) +
                              (tensor.storage_offset() * tensor.itemsize());
    array.data = reinterpret_cast<std::byte*>(address);  // NOLINT(*-int-to-ptr): never followed
    return array;
  }

  Arrays of(const TensorVector& tensors, bool written = false) {
    Arrays arrays;
    arrays.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) arrays.push_back(of(tensor, written));
    return arrays;
  }

 private:
  static constexpr uintptr_t kPastAllMemory = uintptr_t{1} << 62U;
  static constexpr unsigned kStorageBits = 42;

  std::unordered_map<const void*, uintptr_t> numbers_;
};

void add_part(const Call& call, Arrays outputs, Arrays inputs, Collective& to) {
  const int64_t root = call.peer.value_or(-1);
  switch (call.kind) {
    case Kind::kAllreduce:
      return to.allreduce(std::move(outputs), call.op);
    case Kind::kBroadcast:
      return to.broadcast(std::move(outputs), root);
    case Kind::kReduce:
      return to.reduce(std::move(outputs), root, call.op);
    case Kind::kAllgather:
      return to.allgather(std::move(outputs), inputs[0]);
    case Kind::kReduceScatter:
      return to.reduce_scatter(outputs[0], std::move(inputs), call.op);
    case Kind::kGather:
      return to.gather(std::move(outputs), inputs[0], root);
    case Kind::kScatter:
      return to.scatter(outputs[0], std::move(inputs), root);
    case Kind::kAlltoall:
      if (!call.splits) return to.alltoall(std::move(outputs), std::move(inputs));
      return to.alltoall(outputs[0], inputs[0], call.splits->output, call.splits->input);
    default:
      return to.barrier();
  }
}

}  // namespace

Array outline_of(const at::Tensor& tensor) {
  check_plain_memory(tensor);
  if (tensor.numel() == 0) return {nullptr, dtype_on_device(tensor), tensor.sizes()};
  return {tensor.is_meta() ? nullptr : tensor.mutable_data_ptr(), dtype_on_device(tensor),
          tensor.sizes(), tensor.is_contiguous() ? at::IntArrayRef() : tensor.strides()};
}

const char* method_of(Kind kind) {
  static constexpr std::array kNames = {"allreduce",      "broadcast", "reduce",  "allgather",
                                        "reduce_scatter", "gather",    "scatter", "alltoall",
                                        "send",           "recv",      "barrier"};
  return kNames.at(static_cast<size_t>(kind));
}

at::Device Call::device() const {
  std::optional<at::Device> first;
  for (const Part& part : parts) {
    for (const TensorVector* side : {&part.outputs, &part.inputs}) {
      for (const at::Tensor& tensor : *side) {
        if (!tensor.defined()) refuse("a tensor is undefined.");
        if (!first) first = tensor.device();
        if (tensor.device() != *first) refuse_two_devices(*first, tensor.device());
      }
    }
  }
  return first.value_or(at::Device(at::kCPU));
}

TensorVector Call::outputs() const {
  TensorVector all;
  for (const Part& part : parts) all.insert(all.end(), part.outputs.begin(), part.outputs.end());
  return all;
}

std::shared_ptr<Collective> Call::as_collective(Place place) const {
  auto collective = std::make_shared<Collective>(place);
  Outlines outlines;
  for (const Part& part : parts) {
    add_part(*this, outlines.of(part.outputs, true), outlines.of(part.inputs), *collective);
  }
  if (parts.size() > 1) collective->check_fused_overlap();
  return collective;
}

std::shared_ptr<Transfer> Call::as_transfer(Place place) const {
  const bool sending = kind == Kind::kSend;
  const at::Tensor& tensor = (sending ? parts[0].inputs : parts[0].outputs)[0];
  return std::make_shared<Transfer>(sending ? Operation::Type::kSend : Operation::Type::kRecv,
                                    place, Outlines().of(tensor, !sending), peer, tag);
}

}  // namespace pgsdk::backends
