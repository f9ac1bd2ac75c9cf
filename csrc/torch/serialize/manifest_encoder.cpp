#include <c10/util/strides.h>
#include <torch/csrc/autograd/python_variable.h>

#include <map>
#include <string>
#include <tuple>
#include <unordered_map>

#include "torch/serialize/manifest.h"
#include "torch/util/gil.h"

namespace py = pybind11;

namespace pgsdk::manifest {
namespace {

// Shorter strings cost less to repeat than to look up.
constexpr Py_ssize_t kShortString = 64;

bool is_plain_tensor(PyObject* value) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(value)) != THPVariableClass) return false;
  const at::Tensor& tensor = THPVariable_Unpack(value);
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         !tensor.is_meta() && !tensor.requires_grad();
}

class Encoder {
 public:
  Encoder(Tensors& kept, ReadCheck check_readable) : kept_(kept), check_readable_(check_readable) {}

  std::shared_ptr<SerializedObject> run(PyObject* object) {
    manifest_ += static_cast<char>(kVersion);
    value(object, 0, true);
    const WithoutGil released(manifest_.size() >= kMinBulkBytes);
    return std::make_shared<SerializedObject>(manifest_, std::move(segments_));
  }

 private:
  static constexpr size_t kUnfinished = SIZE_MAX;
  struct Seen {
    py::object object;  // It is kept so that no other object takes its address.
    size_t index = kUnfinished;
  };

  void code(Code value) { manifest_ += static_cast<char>(value); }

  void number(uint64_t value) {
    for (; value >= 0x80; value >>= 7U) manifest_ += static_cast<char>(value | 0x80U);
    manifest_ += static_cast<char>(value);
  }

  void counted(Code kind, size_t count) {
    code(kind);
    number(count);
  }

  void string(Code kind, const char* data, size_t length) {
    if (manifest_.size() + length > kMaxManifestBytes) {
      refuse("the object has more than the limit of " + std::to_string(kMaxManifestBytes) +
             " bytes outside tensors. Send it in parts.");
    }
    counted(kind, length);
    const WithoutGil released(length >= kMinBulkBytes);  // Strings cannot change meanwhile.
    manifest_.append(data, length);
  }

  void text(PyObject* object) {
    Py_ssize_t length = 0;
    if (const char* data = PyUnicode_AsUTF8AndSize(object, &length)) {
      return string(Code::kText, data, length);
    }
    PyErr_Clear();
    const py::object bytes = owned(PyUnicode_AsEncodedString(object, "utf-8", "surrogatepass"));
    string(Code::kText, PyBytes_AS_STRING(bytes.ptr()), PyBytes_GET_SIZE(bytes.ptr()));
  }

  // Encodes an object that is too small to share. Returns false for any other.
  bool small(PyObject* object) {
    if (object == Py_None || PyBool_Check(object)) {
      code(object == Py_None ? Code::kNone : object == Py_True ? Code::kTrue : Code::kFalse);
    } else if (PyLong_CheckExact(object)) {
      int overflow = 0;
      const auto bits = static_cast<uint64_t>(PyLong_AsLongLongAndOverflow(object, &overflow));
      if (overflow != 0) return false;
      counted(Code::kInt, (bits << 1U) ^ (0 - (bits >> 63U)));
    } else if (PyFloat_CheckExact(object)) {
      const double real = PyFloat_AS_DOUBLE(object);
      code(Code::kFloat);
      manifest_.append(reinterpret_cast<const char*>(&real), sizeof(real));
    } else if (PyUnicode_CheckExact(object) && PyUnicode_GetLength(object) <= kShortString) {
      text(object);
    } else {
      return false;
    }
    return true;
  }

  // `shared` says that the object may be met again.
  void value(PyObject* object, int depth, bool shared) {
    if (small(object)) return;
    const auto held = py::reinterpret_borrow<py::object>(object);
    if (!shared) return large(object, depth);
    const auto [entry, fresh] = seen_.try_emplace(object, Seen{held});
    size_t& index = entry->second.index;
    if (!fresh) {
      if (index != kUnfinished) return counted(Code::kAgain, index);
      refuse(std::string("a ") + Py_TYPE(object)->tp_name + " in the object contains itself.");
    }
    const size_t start = manifest_.size();
    large(object, depth);
    manifest_[start] = static_cast<char>(static_cast<uint8_t>(manifest_[start]) | kShared);
    index = finished_++;
  }

  void large(PyObject* object, int depth) {
    if (PyUnicode_CheckExact(object)) return text(object);
    if (PyBytes_CheckExact(object)) {
      return string(Code::kBytes, PyBytes_AS_STRING(object), PyBytes_GET_SIZE(object));
    }
    if (is_plain_tensor(object)) return tensor(THPVariable_Unpack(object));
    // Taking a sparse tensor apart reads it.
    if (THPVariable_CheckExact(object) && THPVariable_Unpack(object).is_sparse()) {
      check_readable_(THPVariable_Unpack(object));
    }
    if (++depth > kMaxDepth) {
      refuse("the object is nested deeper than the limit of " + std::to_string(kMaxDepth) + ".");
    }
    if (PyDict_CheckExact(object)) return dict(object, depth);
    if (PyList_CheckExact(object)) return items(Code::kList, object, depth);
    if (PyTuple_CheckExact(object)) return items(Code::kTuple, object, depth);
    if (PyAnySet_CheckExact(object)) {
      const Code kind = PyFrozenSet_CheckExact(object) ? Code::kFrozenSet : Code::kSet;
      return items(kind, owned(PySequence_Tuple(object)).ptr(), depth);
    }
    items(Code::kParts, py::tuple(helper("take_apart")(py::handle(object))).ptr(), depth);
  }

  // Taking an item apart runs Python code, which may change its container.
  static void check_unchanged(Py_ssize_t count, Py_ssize_t count_now) {
    if (count != count_now) refuse("the object changed while it was being read.");
  }

  void items(Code kind, PyObject* sequence, int depth) {
    const Py_ssize_t count = PySequence_Fast_GET_SIZE(sequence);
    counted(kind, count);
    for (Py_ssize_t i = 0; i < count; ++i) {
      PyObject* item = PySequence_Fast_GET_ITEM(sequence, i);
      value(item, depth, kind != Code::kParts && Py_REFCNT(item) > 1);
      check_unchanged(count, PySequence_Fast_GET_SIZE(sequence));
    }
  }

  void dict(PyObject* object, int depth) {
    const Py_ssize_t count = PyDict_GET_SIZE(object);
    counted(Code::kDict, count);
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    Py_ssize_t taken = 0;
    for (Py_ssize_t at = 0; PyDict_Next(object, &at, &key, &item) != 0; ++taken) {
      const bool shared = Py_REFCNT(item) > 1;
      const auto held = py::reinterpret_borrow<py::object>(item);
      value(key, depth, Py_REFCNT(key) > 1);
      value(item, depth, shared);
      check_unchanged(count, PyDict_GET_SIZE(object));
    }
    check_unchanged(count, taken);
  }

  at::Tensor copy_to_cpu(const at::Tensor& tensor) const {
    check_readable_(tensor);
    const WithoutGil released;
    return tensor.cpu();
  }

  // The tensor's conjugate and negative bits.
  static int signs_of(const at::Tensor& tensor) {
    const int signs = (tensor.is_conj() ? 1 : 0) + (tensor.is_neg() ? 2 : 0);
    return signs == 0 ? 0 : signs + (4 * static_cast<int>(tensor.scalar_type()));
  }

  // A tensor that fills its memory travels as that memory, once, however many views it has.
  size_t segment_of(const at::Tensor& tensor, bool dense) {
    const size_t index = segments_.size();
    if (dense && tensor.numel() > 0 && tensor.has_storage()) {
      const auto [entry, fresh] = memories_.try_emplace(
          {tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset() * tensor.itemsize(),
           tensor.nbytes(), signs_of(tensor)},
          index, tensor.storage());
      if (!fresh) return entry->second.first;
    }
    at::Tensor source = tensor.is_cpu() ? tensor : copy_to_cpu(tensor);
    // What is staged is packed in row-major order, which must be that of its memory.
    if (dense && (source.is_conj() || source.is_neg()))
      source = source.as_strided({source.numel()}, {1});
    Array array = kept_.input(source);
    if (dense) array.strides.clear();
    segments_.push_back(std::move(array));
    return index;
  }

  void tensor(const at::Tensor& tensor) {
    const bool dense = tensor.numel() > 0 && tensor.is_non_overlapping_and_dense();
    counted(Code::kTensor, static_cast<uint64_t>(tensor.scalar_type()));
    number(static_cast<uint64_t>(tensor.device().type()));
    number(segment_of(tensor, dense));
    number(tensor.dim());
    const c10::DimVector packed = c10::contiguous_strides(tensor.sizes());
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      number(tensor.size(d));
      number(dense ? tensor.stride(d) : packed[d]);
    }
  }

  Tensors& kept_;
  ReadCheck check_readable_;
  std::string manifest_;
  Arrays segments_;
  std::unordered_map<PyObject*, Seen> seen_;
  size_t finished_ = 0;
  // Maps a storage, offset, length and signs to the segment. It also keeps the storage, so that no
  // other takes its address.
  std::map<std::tuple<const void*, size_t, size_t, int>, std::pair<size_t, c10::Storage>> memories_;
};

}  // namespace

std::shared_ptr<SerializedObject> encode(py::handle object, Tensors& kept,
                                         ReadCheck check_readable) {
  return Encoder(kept, check_readable).run(object.ptr());
}

}  // namespace pgsdk::manifest
