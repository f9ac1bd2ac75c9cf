#include "torch/tensors/dtype.h"

#include <array>
#include <string>

namespace pgsdk {
namespace {

Element element_of(c10::ScalarType type) {
  static constexpr std::array<std::pair<c10::ScalarType, Element>, 20> kElements = {{
      {c10::kBool, Element::kBool},
      {c10::kChar, Element::kInt8},
      {c10::kShort, Element::kInt16},
      {c10::kInt, Element::kInt32},
      {c10::kLong, Element::kInt64},
      {c10::kByte, Element::kUint8},
      {c10::kUInt16, Element::kUint16},
      {c10::kUInt32, Element::kUint32},
      {c10::kUInt64, Element::kUint64},
      {c10::kFloat8_e4m3fn, Element::kFloat8E4M3},
      {c10::kFloat8_e4m3fnuz, Element::kFloat8E4M3Fnuz},
      {c10::kFloat8_e5m2, Element::kFloat8E5M2},
      {c10::kFloat8_e5m2fnuz, Element::kFloat8E5M2Fnuz},
      {c10::kHalf, Element::kFloat16},
      {c10::kBFloat16, Element::kBfloat16},
      {c10::kFloat, Element::kFloat32},
      {c10::kDouble, Element::kFloat64},
      {c10::kComplexHalf, Element::kComplex32},
      {c10::kComplexFloat, Element::kComplex64},
      {c10::kComplexDouble, Element::kComplex128},
  }};
  for (const auto& [known, element] : kElements) {
    if (known == type) return element;
  }
  return Element::kOpaque;
}

}  // namespace

const DType& dtype_of(c10::ScalarType type) {
  struct Table {
    Table() {
      for (size_t i = 0; i < dtypes.size(); ++i) {
        const auto each = static_cast<c10::ScalarType>(i);
        names[i] = c10::getDtypeNames(each).first;
        dtypes[i] = {element_of(each), static_cast<uint8_t>(c10::elementSize(each)), names[i]};
      }
    }
    std::array<std::string, static_cast<size_t>(c10::ScalarType::Undefined)> names;
    std::array<DType, static_cast<size_t>(c10::ScalarType::Undefined)> dtypes;
  };
  // It is never destroyed, as threads may outlive destructors.
  static const Table& table = *new Table;
  return table.dtypes.at(static_cast<size_t>(type));
}

}  // namespace pgsdk
