#include "core/reduce/codec.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "core/common/limits.h"
#include "core/reduce/kernels.h"

namespace pgsdk {
namespace {

using namespace kernels;

// A block of scaled int8 is a cache line: this many steps, then the float32 size of a step.
constexpr size_t kBlockFloats = kCacheLine - sizeof(float);
constexpr float kMostSteps = 127;

struct EncodeBlocks {
  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* in, size_t floats) {
    for (size_t at = 0; at < floats; at += kBlockFloats, out += kCacheLine) {
      std::array<float, kCacheLine> values{};
      const size_t count = std::min(kBlockFloats, floats - at);
      std::memcpy(values.data(), in + (at * sizeof(float)), count * sizeof(float));
      // It is compared as bits, which puts infinity and NaN above all numbers.
      uint32_t largest = 0;
      for (const float value : values) {
        largest = std::max(largest, std::bit_cast<uint32_t>(value) & 0x7fffffffU);
      }
      const bool finite = largest < 0x7f800000U;
      // One below, so that 127 steps cannot round past the largest float.
      const float step = std::max(std::bit_cast<float>(std::max(largest, 1U) - 1) / kMostSteps,
                                  std::numeric_limits<float>::min());
      // Adding this leaves the nearest integer in the low bits.
      constexpr float kRounder = 0x1.8p23F;
      for (size_t i = 0; i < values.size(); ++i) {
        store(out, i, static_cast<uint8_t>(std::bit_cast<uint32_t>((values[i] / step) + kRounder)));
      }
      store(out + kBlockFloats, 0, finite ? step : std::numeric_limits<float>::quiet_NaN());
    }
  }
};

struct DecodeBlocks {
  [[gnu::always_inline]] static void run(std::byte* out, const std::byte* in, size_t floats) {
    for (size_t at = 0; at < floats; at += kBlockFloats, in += kCacheLine) {
      const auto step = load<float>(in + kBlockFloats, 0);
      std::array<float, kCacheLine> values;  // NOLINT(*-member-init): filled just below
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = static_cast<float>(load<int8_t>(in, i)) * step;
      }
      const size_t count = std::min(kBlockFloats, floats - at);
      std::memcpy(out + (at * sizeof(float)), values.data(), count * sizeof(float));
    }
  }
};

}  // namespace

template <typename Format>
Codec Codec::of_float(InstructionSet set) {
  Codec codec;
  codec.unit_bytes_ = sizeof(typename Format::Bits);
  codec.decode = compiled<Function, Widen<Format>>(set);
  codec.encode = compiled<Function, Narrow<Format>>(set);
#ifdef __x86_64__
  if (std::is_same_v<Format, Float16> && set != InstructionSet::kBaseline) {
    codec.decode = widen_f16c;
    codec.encode = narrow_f16c;
  }
#endif
  return codec;
}

std::optional<Codec> Codec::of(Element element, InstructionSet set) {
  switch (element) {
    case Element::kFloat16:
    case Element::kComplex32:
      return of_float<Float16>(set);
    case Element::kBfloat16:
      return of_float<Bfloat16>(set);
    case Element::kFloat8E4M3:
      return of_float<Float8E4M3>(set);
    case Element::kFloat8E5M2:
      return of_float<Float8E5M2>(set);
    case Element::kFloat8E4M3Fnuz:
      return of_float<Float8E4M3Fnuz>(set);
    case Element::kFloat8E5M2Fnuz:
      return of_float<Float8E5M2Fnuz>(set);
    case Element::kScaledInt8: {
      Codec codec;
      codec.unit_floats_ = kBlockFloats;
      codec.unit_bytes_ = kCacheLine;
      codec.encode = compiled<Function, EncodeBlocks>(set);
      codec.decode = compiled<Function, DecodeBlocks>(set);
      return codec;
    }
    default:
      return std::nullopt;
  }
}

}  // namespace pgsdk
