// Conversions between float and the 16-bit and 8-bit floats. They round to nearest even, and
// treat overflow as torch's casts do.
#pragma once

#include <bit>
#include <cstdint>

namespace pgsdk {

struct Bfloat16 {
  using Bits = uint16_t;

  [[gnu::always_inline]] static float widen(Bits bits) {
    return std::bit_cast<float>(uint32_t{bits} << 16U);
  }

  // The result is the upper half.
  [[gnu::always_inline]] static uint32_t rounded(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return value != value ? 0x7fc00000U : bits + 0x7fffU + ((bits >> 16U) & 1U);
  }

  [[gnu::always_inline]] static Bits narrow(float value) {
    return static_cast<Bits>(rounded(value) >> 16U);
  }
};

// What a format does with the codes at the top of its range.
enum class Specials : uint8_t {
  kIeee,          // Infinities and NaNs.
  kSaturating,    // One NaN of each sign; overflow gives the largest number.
  kUnsignedZero,  // The code of -0 is the only NaN; overflow gives it.
};

template <typename Storage, uint32_t kMantissa, uint32_t kBias, Specials kSpecials>
struct SmallFloat {
  using Bits = Storage;

  static constexpr uint32_t kWidth = 8 * sizeof(Bits);
  static constexpr uint32_t kSign = 1U << (kWidth - 1);
  static constexpr uint32_t kTop = kSign - 1;
  static constexpr uint32_t kInfinity = kTop >> kMantissa << kMantissa;
  static constexpr uint32_t kShift = 23 - kMantissa;
  static constexpr uint32_t kRebias = (127 - kBias) << 23U;
  static constexpr uint32_t kSmallestNormal = kRebias + (1U << 23U);
  // Adding this float leaves a subnormal's code, rounded, in the low bits.
  static constexpr uint32_t kAligner = kSmallestNormal + (kShift << 23U);
  static constexpr uint32_t kFloatInfinity = 0x7f800000U;
  static constexpr uint32_t kFloatNan = 0x7fc00000U;

  [[gnu::always_inline]] static float widen(Bits code) {
    const uint32_t magnitude = code & kTop;
    const float subnormal =
        std::bit_cast<float>(kAligner + magnitude) - std::bit_cast<float>(kAligner);
    uint32_t bits = magnitude >> kMantissa == 0 ? std::bit_cast<uint32_t>(subnormal)
                                                : (magnitude << kShift) + kRebias;
    if constexpr (kSpecials == Specials::kIeee) {
      bits = magnitude == kInfinity ? kFloatInfinity : bits;
      bits = magnitude > kInfinity ? kFloatNan | (magnitude << kShift) : bits;
    } else if constexpr (kSpecials == Specials::kSaturating) {
      bits = magnitude == kTop ? kFloatNan : bits;
    } else {
      bits = code == kSign ? kFloatNan : bits;
    }
    return std::bit_cast<float>(bits | ((code & kSign) << (32 - kWidth)));
  }

  [[gnu::always_inline]] static Bits narrow(float value) {
    const uint32_t sign = (std::bit_cast<uint32_t>(value) >> (32 - kWidth)) & kSign;
    const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7fffffffU;
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(bits) + std::bit_cast<float>(kAligner)) -
        kAligner;
    const uint32_t normal =
        (bits - kRebias + ((1U << (kShift - 1)) - 1) + ((bits >> kShift) & 1U)) >> kShift;
    uint32_t code = bits < kSmallestNormal ? subnormal : normal;
    if constexpr (kSpecials == Specials::kUnsignedZero) {
      const uint32_t number = code == 0 ? 0 : code | sign;
      return static_cast<Bits>(code > kTop ? kSign : number);
    } else {
      constexpr uint32_t kOverflow = kSpecials == Specials::kIeee ? kInfinity : kTop - 1;
      code = code > kOverflow ? kOverflow : code;
      // A float16 NaN keeps its payload, so that the bits are those that F16C gives.
      const uint32_t nan = kWidth == 16 ? ((bits | kFloatNan) >> kShift) & kTop : kTop;
      return static_cast<Bits>((bits > kFloatInfinity ? nan : code) | sign);
    }
  }
};

using Float16 = SmallFloat<uint16_t, 10, 15, Specials::kIeee>;
using Float8E5M2 = SmallFloat<uint8_t, 2, 15, Specials::kIeee>;
using Float8E4M3 = SmallFloat<uint8_t, 3, 7, Specials::kSaturating>;
using Float8E5M2Fnuz = SmallFloat<uint8_t, 2, 16, Specials::kUnsignedZero>;
using Float8E4M3Fnuz = SmallFloat<uint8_t, 3, 8, Specials::kUnsignedZero>;

}  // namespace pgsdk
