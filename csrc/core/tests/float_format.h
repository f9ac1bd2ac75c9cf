// Narrow floats worked out from their definitions, by arithmetic and search, with no bit tricks.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/memory/array.h"

namespace pgsdk::test {

class FloatFormat {
 public:
  // What lies past the largest number.
  enum class Top : uint8_t { kInfinity, kSaturates, kNan };

  FloatFormat(int width, int mantissa, int bias, Top top) : sign_(1U << (width - 1)), top_(top) {
    const uint32_t unit = 1U << mantissa;
    finite_ = sign_ - (top == Top::kInfinity ? unit : top == Top::kSaturates ? 1 : 0);
    // One step past the largest number, which decides what rounds to overflow.
    for (uint32_t code = 0; code <= finite_; ++code) {
      const int exponent = code / unit;
      const double digits = (code % unit) + (exponent > 0 ? unit : 0);
      steps_.push_back(std::ldexp(digits, std::max(exponent, 1) - bias - mantissa));
    }
  }

  uint32_t codes() const { return 2 * sign_; }

  float decode(uint32_t code) const {
    const uint32_t magnitude = code % sign_;
    if (top_ == Top::kNan && code == sign_) return NAN;
    if (magnitude > finite_ || (magnitude == finite_ && top_ != Top::kInfinity)) return NAN;
    const float value = magnitude == finite_ ? INFINITY : steps_[magnitude];
    return code >= sign_ ? -value : value;
  }

  // To nearest, and ties to even.
  uint32_t encode(float value) const {
    if (std::isnan(value)) return top_ == Top::kNan ? sign_ : sign_ - 1;
    const double size = std::fabs(value);
    uint32_t code = std::lower_bound(steps_.begin(), steps_.end() - 1, size) - steps_.begin();
    if (code > 0) {
      const double middle = (steps_[code - 1] + steps_[code]) / 2;
      if (size < middle || (size == middle && code % 2 == 1)) --code;
    }
    if (top_ == Top::kNan && (code == finite_ || code == 0)) return code;
    if (top_ == Top::kSaturates) code = std::min(code, finite_ - 1);
    return code + (std::signbit(value) ? sign_ : 0);
  }

  // Null unless the element is made of narrow floats.
  static const FloatFormat* of(Element element) {
    static const FloatFormat half(16, 10, 15, Top::kInfinity), brain(16, 7, 127, Top::kInfinity),
        e5m2(8, 2, 15, Top::kInfinity), e4m3(8, 3, 7, Top::kSaturates),
        e5m2fnuz(8, 2, 16, Top::kNan), e4m3fnuz(8, 3, 8, Top::kNan);
    if (element == Element::kFloat16 || element == Element::kComplex32) return &half;
    if (element == Element::kBfloat16) return &brain;
    if (element == Element::kFloat8E5M2) return &e5m2;
    if (element == Element::kFloat8E4M3) return &e4m3;
    if (element == Element::kFloat8E5M2Fnuz) return &e5m2fnuz;
    return element == Element::kFloat8E4M3Fnuz ? &e4m3fnuz : nullptr;
  }

 private:
  uint32_t sign_;
  Top top_;
  uint32_t finite_;  // how many magnitudes are numbers
  std::vector<double> steps_;
};

}  // namespace pgsdk::test
