#include <c10/core/CPUAllocator.h>
#include <c10/util/safe_numerics.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <cstring>
#include <string>
#include <unordered_map>

#include "core/common/text.h"
#include "torch/serialize/manifest.h"
#include "torch/util/gil.h"

namespace py = pybind11;

namespace pgsdk::manifest {
namespace {

// A value's weight is the work of hashing or comparing it, in which a shared part counts each
// time. Without limits on that, a few hundred bytes could make a key that takes years to hash.
constexpr size_t kBytesPerWeight = 256;
constexpr size_t kMaxKeyWeight = 4096;
constexpr size_t kKeyWeightPerByte = 64;
constexpr size_t kMaxEqualHashes = 1024;
constexpr size_t kValuesPerSignalCheck = 4096;

class Decoder {
 public:
  Decoder(std::string_view manifest, std::vector<at::Tensor> segments, int origin,
          py::handle allowed)
      : rest_(manifest),
        segments_(std::move(segments)),
        origin_(origin),
        allowed_(allowed),
        items_left_(manifest.size()),
        key_weight_left_(kKeyWeightPerByte * (manifest.size() + kMaxKeyWeight)) {}

  py::object run() {
    if (const uint8_t version = byte(); version != kVersion) {
      reject("has format " + std::to_string(version) + ", but this pgsdk reads format " +
             std::to_string(kVersion));
    }
    Value whole = value(0);
    if (!rest_.empty()) reject("goes on past its end");
    return std::move(whole.object);
  }

 private:
  struct Value {
    py::object object;
    size_t weight = 1;
  };
  using Hashes = std::unordered_map<Py_hash_t, size_t>;

  [[noreturn]] void reject(const std::string& what) const {
    throw Failure(Cause::kUsage,
                  "the object from " + name_rank(origin_) + " " + what +
                      ". It was dropped, and the group is still usable.",
                  {origin_});
  }

  std::string_view take(size_t count) {
    if (count > rest_.size()) reject("is cut short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint8_t byte() { return static_cast<uint8_t>(take(1)[0]); }

  uint64_t number() {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
      const uint64_t next = byte();
      value |= (next & 0x7fU) << shift;
      if (next < 0x80) return value;
    }
    reject("has a number that is too long");
  }

  size_t below(size_t limit, const char* what) {
    const uint64_t value = number();
    if (value >= limit) reject(std::string("has ") + what + " out of range");
    return value;
  }

  // Each item takes at least a byte, so all containers together have room for no more than that.
  Py_ssize_t count() {
    const size_t value = below(items_left_ + 1, "a count");
    items_left_ -= value;
    return static_cast<Py_ssize_t>(value);
  }

  // A type that is rebuilt from parts may copy them, so a part must not be a shared value.
  Value value(int depth, bool is_part = false) {
    if (++values_ % kValuesPerSignalCheck == 0 && PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
    const uint8_t mark = byte();
    const auto code = static_cast<Code>(mark % kShared);
    if (code == Code::kAgain && !is_part) return shared_[below(shared_.size(), "a reference")];
    Value made = fresh(code, depth);
    if (mark >= kShared) shared_.push_back(made);
    return made;
  }

  Value fresh(Code code, int depth) {
    switch (code) {
      case Code::kNone:
        return {py::none()};
      case Code::kFalse:
      case Code::kTrue:
        return {py::bool_(code == Code::kTrue)};
      case Code::kInt: {
        const uint64_t bits = number();
        return {py::int_(static_cast<int64_t>((bits >> 1U) ^ (0 - (bits & 1U))))};
      }
      case Code::kFloat: {
        double real = 0;
        std::memcpy(&real, take(sizeof(real)).data(), sizeof(real));
        return {py::float_(real)};
      }
      case Code::kText:
      case Code::kBytes:
        return string(code, take(number()));
      case Code::kTensor:
        return {tensor()};
      default:
        if (code < Code::kList || code > Code::kParts) reject("has an unknown kind of value");
        if (depth == kMaxDepth) {
          reject("is nested deeper than the limit of " + std::to_string(kMaxDepth));
        }
        const bool keyed = code == Code::kSet || code == Code::kFrozenSet || code == Code::kDict;
        return keyed ? table(code, depth + 1) : sequence(code, depth + 1);
    }
  }

  Value string(Code code, std::string_view bytes) const {
    const size_t weight = 1 + (bytes.size() / kBytesPerWeight);
    if (code == Code::kBytes) {
      py::object made =
          owned(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(bytes.size())));
      const WithoutGil released(bytes.size() >= kMinBulkBytes);
      bytes.copy(PyBytes_AS_STRING(made.ptr()), bytes.size());
      return {std::move(made), weight};
    }
    PyObject* text =
        PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "surrogatepass");
    if (text == nullptr && forgive(PyExc_UnicodeError)) reject("has text that is not UTF-8");
    return {owned(text), weight};
  }

  static bool forgive(PyObject* error_class) {
    if (PyErr_ExceptionMatches(error_class) == 0) return false;
    PyErr_Clear();
    return true;
  }

  static void add_weight(Value& whole, const Value& part) {
    whole.weight = std::min(whole.weight + part.weight, kMaxKeyWeight + 1);
  }

  Value sequence(Code code, int depth) {
    const Py_ssize_t length = count();
    Value made{owned(code == Code::kList ? PyList_New(length) : PyTuple_New(length))};
    for (Py_ssize_t i = 0; i < length; ++i) {
      Value item = value(depth, code == Code::kParts);
      add_weight(made, item);
      PyObject* const stolen = item.object.release().ptr();
      if (code == Code::kList) {
        PyList_SET_ITEM(made.object.ptr(), i, stolen);
      } else {
        PyTuple_SET_ITEM(made.object.ptr(), i, stolen);
      }
    }
    if (code == Code::kParts) made.object = helper("put_together")(made.object, origin_, allowed_);
    return made;
  }

  // `hashes` is null if there are too few keys for a hash flooding attack.
  Value key(int depth, Hashes* hashes) {
    Value made = value(depth);
    if (made.weight > std::min(kMaxKeyWeight, key_weight_left_)) {
      reject("has keys that are too large: the limit for one is " + std::to_string(kMaxKeyWeight) +
             " items");
    }
    key_weight_left_ -= made.weight;
    if (PyUnicode_CheckExact(made.object.ptr())) return made;  // Their hashes are salted.
    const Py_hash_t hash = PyObject_Hash(made.object.ptr());
    if (hash == -1 && forgive(PyExc_TypeError)) reject("has a key that cannot be hashed");
    if (hash == -1) throw py::error_already_set();
    if (hashes != nullptr && ++(*hashes)[scrambled(hash)] > kMaxEqualHashes) {
      reject("has more than the limit of " + std::to_string(kMaxEqualHashes) +
             " keys with one hash");
    }
    return made;
  }

  // This is one to one and unknown to the sender, so that the table of hashes cannot be flooded
  // either.
  static Py_hash_t scrambled(Py_hash_t hash) {
    static const auto salt = static_cast<uint64_t>(py::hash(py::str("pgsdk")));
    const uint64_t mixed = (static_cast<uint64_t>(hash) ^ salt) * 0x9e3779b97f4a7c15ULL;
    return static_cast<Py_hash_t>(mixed ^ (mixed >> 32U));
  }

  Value table(Code code, int depth) {
    const Py_ssize_t length = count();
    Value made{owned(code == Code::kDict ? PyDict_New() : PySet_New(nullptr))};
    PyObject* const target = made.object.ptr();
    Hashes hashes;
    for (Py_ssize_t i = 0; i < length; ++i) {
      const Value name = key(depth, std::cmp_greater(length, kMaxEqualHashes) ? &hashes : nullptr);
      add_weight(made, name);
      const int status = code == Code::kDict
                             ? PyDict_SetItem(target, name.object.ptr(), value(depth).object.ptr())
                             : PySet_Add(target, name.object.ptr());
      if (status != 0) throw py::error_already_set();
    }
    if (code == Code::kFrozenSet) made.object = owned(PyFrozenSet_New(target));
    return made;
  }

  py::object tensor() {
    const auto dtype = static_cast<at::ScalarType>(
        below(static_cast<size_t>(at::ScalarType::Undefined), "a dtype"));
    const auto device =
        static_cast<at::DeviceType>(below(c10::COMPILE_TIME_MAX_DEVICE_TYPES, "a device"));
    const size_t index = below(segments_.size(), "a tensor");
    c10::DimVector sizes(below(kMaxDimensions + 1, "a number of dimensions"));
    c10::DimVector strides(sizes.size());
    uint64_t elements = 1;  // An empty dimension counts as one.
    uint64_t last = 0;
    bool overflow = false;
    for (size_t d = 0; d < sizes.size(); ++d) {
      sizes[d] = static_cast<int64_t>(below(INT64_MAX, "a shape"));
      strides[d] = static_cast<int64_t>(below(INT64_MAX, "a stride"));
      const uint64_t extent = std::max<int64_t>(sizes[d], 1);
      uint64_t reach = 0;
      overflow |= c10::mul_overflows(elements, extent, &elements) || elements > INT64_MAX ||
                  c10::mul_overflows(extent - 1, static_cast<uint64_t>(strides[d]), &reach) ||
                  c10::add_overflows(last, reach, &last);
    }
    const bool empty = std::ranges::find(sizes, 0) != sizes.end();
    const size_t bytes = segments_[index].nbytes();
    if (overflow || last >= elements || c10::isQIntType(dtype) ||
        bytes % c10::elementSize(dtype) != 0 ||
        bytes / c10::elementSize(dtype) != (empty ? 0 : elements)) {
      reject("has a tensor that does not fit its memory");
    }
    if (device != at::kCPU && segments_[index].is_cpu()) {
      segments_[index] = helper("to_device")(segments_[index], c10::DeviceTypeName(device, true))
                             .cast<at::Tensor>();
    }
    const at::Tensor& memory = segments_[index];
    at::Tensor made = at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(memory.storage()), c10::DispatchKeySet(memory.options().computeDispatchKey()),
        c10::scalarTypeToTypeMeta(dtype));
    made.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
    return owned(THPVariable_Wrap(made));
  }

  std::string_view rest_;
  std::vector<at::Tensor> segments_;
  int origin_;
  py::handle allowed_;
  size_t items_left_;
  size_t key_weight_left_;
  size_t values_ = 0;
  std::vector<Value> shared_;
};

}  // namespace

std::vector<at::Tensor> segments_of(const SerializedObject& serialized) {
  using Share = std::shared_ptr<std::byte>;
  std::vector<at::Tensor> tensors;
  for (const SerializedObject::Segment& segment : serialized.segments()) {
    c10::DataPtr data(
        segment.memory.get(), new Share(segment.memory),
        [](void* share) { delete static_cast<Share*>(share); }, at::kCPU);
    c10::Storage storage(c10::Storage::use_byte_size_t(), segment.bytes, std::move(data),
                         c10::GetCPUAllocator(), /*resizable=*/true);
    tensors.push_back(at::detail::make_tensor<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
        c10::scalarTypeToTypeMeta(at::kByte)));
    tensors.back().unsafeGetTensorImpl()->set_sizes_contiguous(static_cast<int64_t>(segment.bytes));
  }
  return tensors;
}

py::object decode(std::string_view manifest, std::vector<at::Tensor> segments, int origin,
                  py::handle allowed) {
  return Decoder(manifest, std::move(segments), origin, allowed).run();
}

}  // namespace pgsdk::manifest
