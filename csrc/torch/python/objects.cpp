#include "torch/python/objects.h"

#include <ATen/DeviceAccelerator.h>
#include <torch/csrc/utils/pybind.h>

#include "core/collectives/collective.h"
#include "core/collectives/object_exchange.h"
#include "core/p2p/transfer.h"
#include "torch/serialize/manifest.h"
#include "torch/util/device.h"
#include "torch/util/gil.h"

namespace py = pybind11;

namespace pgsdk {
namespace {

// A Python object that any thread may release. torch's own holder would double the time that this
// module takes to compile.
class HeldObject final : public c10::ivalue::PyObjectHolder {
 public:
  explicit HeldObject(py::object object) : object_(std::move(object)) {}
  HeldObject(const HeldObject&) = delete;
  HeldObject& operator=(const HeldObject&) = delete;

  ~HeldObject() override {  // NOLINT(bugprone-exception-escape): taking the GIL does not throw
    PyObject* const object = object_.release().ptr();
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    Py_DECREF(object);
  }

  PyObject* getPyObject() override { return object_.ptr(); }
  c10::InferredType tryToInferType() override { return {c10::PyObjectType::get()}; }
  c10::IValue toIValue(const c10::TypePtr& /*type*/, std::optional<int32_t> /*count*/) override {
    refuse("the result of an object collective is only for Python.");
  }
  std::string toStr() override { return "an object"; }
  std::vector<at::Tensor> extractTensors() override { return {}; }

 private:
  py::object object_;
};

c10::IValue held(py::handle object) {
  return c10::intrusive_ptr<c10::ivalue::PyObjectHolder>(
      c10::make_intrusive<HeldObject>(py::reinterpret_borrow<py::object>(object)));
}

py::object exposed(const c10::IValue& value) {
  if (value.isNone()) return py::none();
  return py::reinterpret_borrow<py::object>(value.toPyObject());
}

// Asking for it must not start an accelerator that the program has not used.
at::Device current_device() {
  const std::optional<at::DeviceType> type = at::getAccelerator();
  if (!type || !manifest::helper("is_in_use")(c10::DeviceTypeName(*type, true)).cast<bool>())
    return at::kCPU;
  return c10::impl::VirtualGuardImpl(*type).getDevice();
}

// Rebuilds the objects when they are first asked for. The GIL guards it.
class Objects final : public ResultBuilder {
 public:
  // `allow_pickle` is null or None if it was not given.
  explicit Objects(PyObject* allow_pickle) {
    if (allow_pickle == nullptr || allow_pickle == Py_None || allow_pickle == Py_False) return;
    allowed_ = held(manifest::helper("checked_allowance")(py::handle(allow_pickle)));
  }

  void add_own(py::handle object) { entries_.push_back({.object = held(object)}); }
  void add(std::shared_ptr<SerializedObject> serialized, int origin) {
    entries_.push_back({.serialized = std::move(serialized), .origin = origin});
  }

  bool is_object() const override { return true; }

  c10::IValue object() override {
    const py::gil_scoped_acquire gil;
    if (!gathered) return rebuilt(entries_[0]);
    py::list all;
    for (Entry& entry : entries_) all.append(exposed(rebuilt(entry)));
    return held(all);
  }

  bool gathered = false;           // If set, the result is a list.
  const Transfer* recv = nullptr;  // If set, it has the origin and the object.

 private:
  struct Entry {
    std::shared_ptr<SerializedObject> serialized = nullptr;
    int origin = 0;
    std::optional<std::vector<at::Tensor>> segments = std::nullopt;
    c10::IValue object = {};
  };

  c10::IValue rebuilt(Entry& entry) const {
    if (!entry.object.isNone()) return entry.object;
    const SerializedObject& serialized = recv != nullptr ? *recv->object : *entry.serialized;
    if (!entry.segments) entry.segments = manifest::segments_of(serialized);
    const DeviceScope scope(device_);
    const py::object made =
        manifest::decode(serialized.manifest(), *entry.segments,
                         recv != nullptr ? recv->peer : entry.origin, exposed(allowed_));
    // Decoding may let another thread in, and both must give the same object.
    if (entry.object.isNone()) entry.object = held(made);
    return entry.object;
  }

  // A future rebuilds them on another thread, but tensors go to the caller's device.
  const at::Device device_ = current_device();
  c10::IValue allowed_;
  std::vector<Entry> entries_;
};

Objects& expect_objects(Tensors& kept, PyObject* allow_pickle) {
  kept.builder = std::make_unique<Objects>(allow_pickle);
  return static_cast<Objects&>(*kept.builder);
}

constexpr const char* kPackedName = "pgsdk.packed";

std::shared_ptr<SerializedObject> encode(Session& session, py::handle object, Tensors& kept) {
  return manifest::encode(object, kept,
                          [&](const at::Tensor& read) { session.check_readable(read); });
}

std::shared_ptr<SerializedObject> serialized_of(Session& session, PyObject* object, Tensors& kept) {
  if (PyCapsule_IsValid(object, kPackedName) == 0) return encode(session, object, kept);
  return *static_cast<std::shared_ptr<SerializedObject>*>(
      PyCapsule_GetPointer(object, kPackedName));
}

int32_t tag_in(const Arguments& in, size_t index) {
  return Transfer::object_tag(in.optional_integer(index).value_or(0));
}

// With no root, every rank is an origin.
std::shared_ptr<Operation> share_objects(Session& session, const char* name,
                                         const Signature& signature, const Arguments& in,
                                         size_t allow_pickle, Membership membership,
                                         Tensors& kept) {
  auto collective = std::make_shared<Collective>(membership, signature, name);
  const std::optional<int64_t> root = signature.peer;
  Objects& objects = expect_objects(kept, in.raw(allow_pickle));
  objects.gathered = !root;
  ObjectExchange::Objects serialized(membership.size);
  for (int origin = 0; origin < membership.size; ++origin) {
    if (root && origin != root) continue;
    if (origin == membership.rank) {
      serialized[origin] = encode(session, in.required(0), kept);
      objects.add_own(in.raw(0));
    } else {
      serialized[origin] = std::make_shared<SerializedObject>();
      objects.add(serialized[origin], origin);
    }
  }
  collective->objects = std::make_unique<ObjectExchange>(membership, std::move(serialized));
  return collective;
}

// A copy of the object, tensors included, that `send_object` takes in its place any number of
// times.
py::object pack_object(py::handle object) {
  Tensors kept;
  const std::shared_ptr<SerializedObject> serialized =
      manifest::encode(object, kept, [](const at::Tensor&) {});
  auto copy = std::make_unique<std::shared_ptr<SerializedObject>>();
  {
    const WithoutGil released(serialized->bytes() >= manifest::kMinBulkBytes);
    while (kept.before && kept.before->advance()) {
    }
    *copy = serialized->copy();
  }
  return py::capsule(copy.release(), kPackedName, [](void* serialized) {
    delete static_cast<std::shared_ptr<SerializedObject>*>(serialized);
  });
}

}  // namespace

void bind_objects(py::module_& module) {
  module.def("pack_object", pack_object);
  // This does what a receiver does. Tests use it to decode manifests that no sender would write.
  module.def("decode_manifest", [](const std::string& manifest, std::vector<at::Tensor> segments) {
    return manifest::decode(manifest, std::move(segments), 0, py::none());
  });
}

WorkPointer BroadcastObject::call(Session& session, const Arguments& in) {
  const Signature signature{.kind = CallKind::kBroadcast, .peer = in.integer(1)};
  return session.issue(signature, in.timeout(2), [&](Membership membership, Tensors& kept) {
    return share_objects(session, kName, signature, in, 3, membership, kept);
  });
}

WorkPointer AllgatherObject::call(Session& session, const Arguments& in) {
  const Signature signature{CallKind::kAllgather};
  return session.issue(signature, in.timeout(1), [&](Membership membership, Tensors& kept) {
    return share_objects(session, kName, signature, in, 2, membership, kept);
  });
}

WorkPointer SendObject::call(Session& session, const Arguments& in) {
  return session.issue({CallKind::kSend}, in.timeout(3), [&](Membership membership, Tensors& kept) {
    const int64_t dst = in.integer(1);
    expect_objects(kept, nullptr).add_own(Py_None);
    return std::make_shared<Transfer>(Operation::Type::kSend, membership,
                                      serialized_of(session, in.required(0), kept), dst,
                                      tag_in(in, 2));
  });
}

WorkPointer RecvObject::call(Session& session, const Arguments& in) {
  return session.issue({CallKind::kRecv}, in.timeout(2), [&](Membership membership, Tensors& kept) {
    auto recv = std::make_shared<Transfer>(Operation::Type::kRecv, membership,
                                           std::make_shared<SerializedObject>(),
                                           in.optional_integer(0), tag_in(in, 1));
    Objects& objects = expect_objects(kept, in.raw(3));
    objects.add(nullptr, recv->peer);
    objects.recv = recv.get();
    return recv;
  });
}

}  // namespace pgsdk
