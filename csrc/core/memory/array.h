// The core's view of a tensor, and a cursor that walks tensors as plain bytes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/common/extents.h"

namespace pgsdk {

// What the reduction kernels need to know of a dtype. kOpaque can be moved but not reduced.
enum class Element : uint8_t {
  kOpaque,
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kFloat8E4M3,
  kFloat8E4M3Fnuz,
  kFloat8E5M2,
  kFloat8E5M2Fnuz,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
  kScaledInt8,  // This is used only between hosts.
};

struct DType {
  Element element = Element::kOpaque;
  uint8_t size = 1;
  std::string_view name;  // Ranks compare this name, which must outlive every Array.

  bool operator==(const DType& other) const {
    return name.data() == other.name.data() || name == other.name;
  }
};

class Region;

// A tensor's memory, which it does not own. Its bytes are its elements in row-major order, whatever
// the strides.
struct Array {
  Array(void* data, DType dtype, std::span<const int64_t> shape,
        std::span<const int64_t> strides = {});

  bool contiguous() const { return strides.empty(); }
  size_t count() const { return bytes / dtype.size; }
  // "float32[2, 3]"
  std::string describe() const;

  std::byte* data;
  DType dtype;
  size_t bytes;
  Extents shape;
  Extents strides;                 // In elements. It is empty if the array is contiguous.
  const Region* region = nullptr;  // Set if it lies in memory that peers can map.
};

using Arrays = std::vector<Array>;
using Bytes = std::span<const std::byte>;

inline size_t bytes_in(const Arrays& arrays) {
  size_t bytes = 0;
  for (const Array& array : arrays) bytes += array.bytes;
  return bytes;
}

// The shape without its dimensions of one. All empty shapes are the same.
std::vector<int64_t> squeezed(std::span<const int64_t> shape);

// Walks a range of the bytes of consecutive arrays of one dtype, in whole elements.
class Cursor {
 public:
  Cursor() = default;
  Cursor(const Array* arrays, size_t offset, size_t length);
  explicit Cursor(const Array& array) : Cursor(&array, 0, array.bytes) {}
  explicit Cursor(const Arrays& arrays) : Cursor(arrays.data(), 0, bytes_in(arrays)) {}

  bool operator==(const Cursor& other) const = default;

  size_t remaining() const { return remaining_; }
  // The address of the next `length` bytes, or null if they are not contiguous.
  std::byte* direct(size_t length) const {
    const bool whole =
        remaining_ > 0 && array_->contiguous() && position_ + length <= array_->bytes;
    return whole ? array_->data + position_ : nullptr;
  }
  // How many of the next bytes are contiguous. In a strided array, it is zero.
  size_t run() const {
    return remaining_ > 0 && array_->contiguous() ? std::min(remaining_, array_->bytes - position_)
                                                  : 0;
  }
  // The region that the next byte lies in, if any.
  const Region* region() const { return remaining_ > 0 ? array_->region : nullptr; }
  // Whether `other` walks the very same elements, in the same order, within one array.
  bool walks_same_elements(const Cursor& other) const;
  // Up to `length` of the bytes from `offset` on.
  Cursor slice(size_t offset, size_t length) const;
  void skip(size_t length);
  // Takes the next bytes. They are packed into `scratch` only if they are not contiguous.
  Bytes read(size_t length, std::byte* scratch);
  void write(Bytes bytes);
  // Has `make` write the next bytes, in place or else by way of `scratch`.
  template <typename Make>
  void fill(size_t length, std::byte* scratch, const Make& make) {
    std::byte* out = direct(length);
    make(out != nullptr ? out : scratch);
    out != nullptr ? skip(length) : write({scratch, length});
  }

 private:
  template <bool kWrite>
  void copy(std::byte* packed, size_t length);

  const Array* array_ = nullptr;
  size_t position_ = 0;
  size_t remaining_ = 0;
};

}  // namespace pgsdk
