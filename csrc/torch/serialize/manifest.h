// Serializes Python objects. Everything here needs the GIL.
//
// A manifest is a version byte and one value. A value is a code, followed by what the code calls
// for. Numbers are LEB128. The elements of tensors are not in the manifest, but in the object's
// segments.
#pragma once

#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>

#include <memory>
#include <vector>

#include "core/protocol/serialized_object.h"
#include "torch/tensors/tensors.h"

namespace pgsdk::manifest {

inline constexpr uint8_t kVersion = 1;
inline constexpr int kMaxDepth = 256;
// From this many bytes on, a copy takes longer than it does to hand the GIL to another thread.
inline constexpr size_t kMinBulkBytes = 4 * kMiB;

enum class Code : uint8_t {
  kNone,
  kFalse,
  kTrue,
  kInt,    // a zigzag number
  kFloat,  // eight bytes
  kText,   // length, UTF-8
  kBytes,  // length, bytes
  kList,   // for these six: count, items
  kTuple,
  kSet,
  kFrozenSet,
  kDict,    // keys and values, in turn
  kParts,   // any other type, as `pgsdk._native.objects` takes it apart
  kTensor,  // dtype, device type, segment, dimensions, and the extent and stride of each
  // the index of an earlier value among those marked as shared, in the order of their ends
  kAgain,
};
// This is added to the code of a value that may occur again.
inline constexpr uint8_t kShared = 0x80;

// `kept` keeps the tensors' memory alive. `check_readable` gets those that are read at once.
using ReadCheck = c10::function_ref<void(const at::Tensor&)>;
std::shared_ptr<SerializedObject> encode(pybind11::handle object, Tensors& kept,
                                         ReadCheck check_readable);

// The segments of a serialized object that has arrived, as flat tensors of bytes.
std::vector<at::Tensor> segments_of(const SerializedObject& serialized);
// Trusts nothing in the manifest. `allowed` is the receiver's `allow_pickle`.
pybind11::object decode(std::string_view manifest, std::vector<at::Tensor> segments, int origin,
                        pybind11::handle allowed);

inline pybind11::object helper(const char* name) {
  return pybind11::module_::import("pgsdk._native.objects").attr(name);
}

inline pybind11::object owned(PyObject* made) {
  if (made == nullptr) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(made);
}

}  // namespace pgsdk::manifest
