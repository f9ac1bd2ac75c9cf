// Test tensors that know what their memory should hold, gaps and margins included.
#pragma once

#include "core/memory/array.h"
#include "core/tests/runner.h"

namespace pgsdk::test {

inline constexpr DType kUint8{Element::kUint8, 1, "uint8"};
inline constexpr DType kUint16{Element::kUint16, 2, "uint16"};
inline constexpr DType kUint32{Element::kUint32, 4, "uint32"};
inline constexpr DType kFloat32{Element::kFloat32, 4, "float32"};
inline constexpr DType kUint64{Element::kUint64, 8, "uint64"};

using Shape = std::vector<int64_t>;
using Values = std::vector<uint64_t>;  // the bits of each element, in row-major order

DType random_dtype(Random& random);
// Of up to `most` elements. It may be empty, or have no dimensions.
Shape random_shape(Random& random, int most);
// Where each element lies, in elements. No strides means contiguous.
std::vector<int64_t> offsets_of(const Shape& shape, const Shape& strides);

class Tensor {
 public:
  // Has random contents and a random layout.
  Tensor(Random& random, DType dtype, Shape shape);

  Array array();
  Values initial_values() const;
  // Sets what the next elements should become.
  void expect(const Values& values);
  bool as_expected() const { return memory_ == expected_; }
  bool untouched() const { return memory_ == initial_; }
  // Overwrites it as its owner might, so that a late read or write shows. It is then untouched.
  void reuse();

 private:
  DType dtype_;
  Shape shape_;
  Shape strides_;
  std::vector<int64_t> offsets_;
  size_t expected_count_ = 0;
  std::string memory_, initial_, expected_;
};

}  // namespace pgsdk::test
