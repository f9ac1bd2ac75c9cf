// Every dtype and op, on each instruction set that this CPU has.
#include "core/reduce/reducer.h"

#include <bit>
#include <cstring>

#include "core/common/failure.h"
#include "core/reduce/narrow_float.h"
#include "core/tests/float_format.h"
#include "core/tests/runner.h"

namespace pgsdk::test {
namespace {

using enum Element;
using enum ReduceOp;

enum class Family : uint8_t { kTruth, kSigned, kUnsigned, kReal, kComplex };

struct Type {
  Element element;
  uint8_t size;
  Family family;

  // A complex number has two parts, and any other has one.
  size_t part_size() const { return family == Family::kComplex ? size / 2 : size; }
  bool floating() const { return family >= Family::kReal; }
  bool has(ReduceOp op) const {
    if (floating()) return op <= (family == Family::kReal ? kMax : kProduct);
    return op != kAvg || family != Family::kTruth;
  }
};

constexpr Type kTypes[] = {
    {kBool, 1, Family::kTruth},          {kInt8, 1, Family::kSigned},
    {kInt16, 2, Family::kSigned},        {kInt32, 4, Family::kSigned},
    {kInt64, 8, Family::kSigned},        {kUint8, 1, Family::kUnsigned},
    {kUint16, 2, Family::kUnsigned},     {kUint32, 4, Family::kUnsigned},
    {kUint64, 8, Family::kUnsigned},     {kFloat8E4M3, 1, Family::kReal},
    {kFloat8E4M3Fnuz, 1, Family::kReal}, {kFloat8E5M2, 1, Family::kReal},
    {kFloat8E5M2Fnuz, 1, Family::kReal}, {kFloat16, 2, Family::kReal},
    {kBfloat16, 2, Family::kReal},       {kFloat32, 4, Family::kReal},
    {kFloat64, 8, Family::kReal},        {kComplex32, 4, Family::kComplex},
    {kComplex64, 8, Family::kComplex},   {kComplex128, 16, Family::kComplex},
};

using Parts = std::vector<uint64_t>;  // the bits of each

double decode(const Type& type, uint64_t bits) {
  if (const FloatFormat* format = FloatFormat::of(type.element)) return format->decode(bits);
  if (type.part_size() == 4) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  return std::bit_cast<double>(bits);
}

uint64_t encode(const Type& type, double value) {
  if (const FloatFormat* format = FloatFormat::of(type.element)) return format->encode(value);
  if (type.part_size() == 4) return std::bit_cast<uint32_t>(static_cast<float>(value));
  return std::bit_cast<uint64_t>(value);
}

uint64_t combine_integers(const Type& type, ReduceOp op, uint64_t a, uint64_t b) {
  const int unused = 64 - (8 * type.size);
  const uint64_t sign = type.family == Family::kSigned ? uint64_t{1} << 63U >> unused : 0;
  if (op == kMin || op == kMax) return ((a ^ sign) < (b ^ sign)) == (op == kMin) ? a : b;
  if (op == kSum && type.family == Family::kTruth) return a | b;
  if (op == kSum || op == kProduct) return (op == kSum ? a + b : a * b) << unused >> unused;
  return op == kBand ? a & b : op == kBor ? a | b : a ^ b;
}

template <typename T>
Parts reduce_floats(const Type& type, ReduceOp op, const std::vector<Parts>& operands) {
  const bool pairs = type.family == Family::kComplex && op == kProduct;
  Parts result;
  for (size_t i = 0; i < operands[0].size(); i += pairs ? 2 : 1) {
    T a = decode(type, operands[0][i]);
    T ai = pairs ? decode(type, operands[0][i + 1]) : 0;
    for (const Parts& operand : std::span(operands).subspan(1)) {
      const T b = decode(type, operand[i]);
      if (pairs) {
        const T bi = decode(type, operand[i + 1]);
        ai = (std::exchange(a, (a * b) - (ai * bi)) * bi) + (ai * b);
      } else if (op == kMin || op == kMax) {
        if (std::isnan(b) || (op == kMin ? b < a : b > a)) a = b;
      } else {
        a = op == kProduct ? a * b : a + b;
      }
    }
    result.push_back(encode(type, op == kAvg ? a / static_cast<T>(operands.size()) : a));
    if (pairs) result.push_back(encode(type, ai));
  }
  return result;
}

Parts reference(const Type& type, ReduceOp op, const std::vector<Parts>& operands) {
  if (type.floating()) {
    return (type.part_size() == 8 ? reduce_floats<double> : reduce_floats<float>)(type, op,
                                                                                  operands);
  }
  Parts result = operands[0];
  for (const Parts& operand : std::span(operands).subspan(1)) {
    for (size_t i = 0; i < operand.size(); ++i) {
      result[i] = combine_integers(type, op == kAvg ? kSum : op, result[i], operand[i]);
    }
  }
  if (op != kAvg) return result;
  const int unused = 64 - (8 * type.size);
  for (uint64_t& sum : result) {
    const bool negative = type.family == Family::kSigned && sum << unused >> 63U != 0;
    const uint64_t quotient = ((negative ? -sum : sum) << unused >> unused) / operands.size();
    sum = (negative ? -quotient : quotient) << unused >> unused;
  }
  return result;
}

// `into` is the term that is overwritten, or one past the last for separate memory.
Parts reduce(const Type& type, ReduceOp op, InstructionSet set, const std::vector<Parts>& operands,
             size_t into) {
  const size_t size = type.part_size();
  Parts result(operands[0].size());
  // Each starts at an odd address, as frames may.
  std::vector memory(operands.size() + 1, std::vector<std::byte>(1 + (result.size() * size)));
  std::vector<const std::byte*> starts;
  for (size_t rank = 0; rank < operands.size(); ++rank) {
    std::byte* start = memory[rank].data() + 1;
    for (size_t i = 0; i < result.size(); ++i)
      std::memcpy(start + (i * size), &operands[rank][i], size);
    starts.push_back(start);
  }
  std::byte* out = memory[into].data() + 1;
  Reducer({type.element, type.size, "test"}, op, set)(out, starts, result.size() * size);
  for (size_t i = 0; i < result.size(); ++i) std::memcpy(&result[i], out + (i * size), size);
  return result;
}

// Where two NaNs meet, which one's payload stays is up to the compiler; so `one_nan` is needed
// for the bits of a NaN to be the same on each instruction set.
void check(const Type& type, ReduceOp op, const std::vector<Parts>& operands, size_t into,
           bool one_nan) {
  const Parts expected = reference(type, op, operands);
  Parts baseline;
  for (int set = 0; set <= static_cast<int>(best_instruction_set()); ++set) {
    const Parts result = reduce(type, op, static_cast<InstructionSet>(set), operands, into);
    if (set == 0) baseline = result;
    for (size_t i = 0; i < result.size(); ++i) {
      const auto is_nan = [&](uint64_t bits) {
        return type.floating() && std::isnan(decode(type, bits));
      };
      const auto where = [&] {
        return "element type " + std::to_string(static_cast<int>(type.element)) + ", op " +
               std::string(name_of(op)) + ", set " + std::to_string(set) + ", part " +
               std::to_string(i);
      };
      CHECK(result[i] == expected[i] || (is_nan(result[i]) && is_nan(expected[i])), where());
      CHECK(result[i] == baseline[i] || !one_nan, where());
    }
  }
}

uint64_t random_part(Random& random, const Type& type) {
  if (type.family == Family::kTruth) return random.below(2);
  if (!type.floating() || random.one_in(8)) return random.bits() >> (64 - (8 * type.part_size()));
  if (random.one_in(16)) return encode(type, random.pick<double>({0, -0.0, INFINITY, NAN}));
  return encode(type, static_cast<int64_t>(random.bits()) / 3e18);
}

TEST(each_dtype_and_op_matches_the_reference_or_is_refused, 6) {
  for (const Type& type : kTypes) {
    for (int index = 0; index < kReduceOpCount; ++index) {
      const auto op = static_cast<ReduceOp>(index);
      // Past one block of partial results at times, and mostly with a tail.
      const size_t count = random.below(random.one_in(4) ? 1200 + (4096 / type.size) : 150);
      std::vector operands(random.between(1, 5), Parts(count * type.size / type.part_size()));
      for (Parts& operand : operands) {
        for (uint64_t& part : operand) part = random_part(random, type);
      }
      bool refused = false;
      try {
        check(type, op, operands, random.below(operands.size() + 1), false);
      } catch (const Failure& failure) {
        refused = failure.cause() == Cause::kUsage;
      }
      CHECK(refused != type.has(op));
    }
  }
}

TEST(every_narrow_float_survives_a_reduction_bit_for_bit_on_each_set, 1) {
  for (const Type& type : kTypes) {
    const FloatFormat* format = FloatFormat::of(type.element);
    if (format == nullptr || type.family != Family::kReal) continue;
    Parts codes, ones, next;
    for (uint32_t code = 0; code < format->codes(); ++code) {
      codes.push_back(code);
      ones.push_back(format->encode(1));
      next.push_back((code + 1) % format->codes());
    }
    check(type, kProduct, {codes, ones}, 2, true);
    check(type, kAvg, {codes, next}, 2, false);  // a tie between each two neighbours
    check(type, kSum, {Parts(20, format->encode(INFINITY)), Parts(20, format->encode(-INFINITY))},
          2, type.size == 2);
  }
}

template <typename Format>
void check_conversions(Element element) {
  const FloatFormat& format = *FloatFormat::of(element);
  for (uint32_t code = 0; code < format.codes(); ++code) {
    const float value = format.decode(code);
    if (std::isnan(value)) {
      CHECK(std::isnan(Format::widen(code)));
      CHECK(std::isnan(format.decode(Format::narrow(Format::widen(code)))));
      continue;
    }
    CHECK(std::bit_cast<uint32_t>(Format::widen(code)) == std::bit_cast<uint32_t>(value));
    CHECK(Format::narrow(value) == code);
    // Mirrored from below, so that the edge of overflow is tried too.
    const float half_step = (value - format.decode(code == 0 ? 1 : code - 1)) / 2;
    for (const float tie : {value - half_step, value + half_step, value * 4, value / 3}) {
      if (std::isnan(tie)) continue;
      for (const float near :
           {std::nextafter(tie, -INFINITY), tie, std::nextafter(tie, INFINITY)}) {
        CHECK(Format::narrow(near) == format.encode(near), std::to_string(code));
      }
    }
  }
  for (const uint32_t nan : {0x7f800001U, 0xffffffffU}) {
    CHECK(std::isnan(format.decode(Format::narrow(std::bit_cast<float>(nan)))));
  }
}

TEST(every_narrow_float_round_trips_and_ties_go_to_even, 1) {
  check_conversions<Float16>(kFloat16);
  check_conversions<Bfloat16>(kBfloat16);
  check_conversions<Float8E5M2>(kFloat8E5M2);
  check_conversions<Float8E4M3>(kFloat8E4M3);
  check_conversions<Float8E5M2Fnuz>(kFloat8E5M2Fnuz);
  check_conversions<Float8E4M3Fnuz>(kFloat8E4M3Fnuz);
}

}  // namespace
}  // namespace pgsdk::test
