#include "core/reduce/reducer.h"

#include <algorithm>
#include <array>
#include <string>

#include "core/common/failure.h"
#include "core/common/limits.h"
#include "core/reduce/kernels.h"

namespace pgsdk {
namespace {

using namespace kernels;
using CombineFn = Reducer::CombineFn;

// Partial results are kept in blocks that stay in the first-level cache.
constexpr size_t kBlockBytes = 4 * kKiB;
struct alignas(kCacheLine) Block {
  std::array<std::byte, kBlockBytes> bytes;
};

template <typename T, const auto& kFunction>
CombineFn combining(InstructionSet set) {
  return compiled<CombineFn, Combine<T, kFunction>>(set);
}

CombineFn for_bits(ReduceOp op, InstructionSet set) {
  if (op == ReduceOp::kBand) return combining<uint8_t, kAnd>(set);
  if (op == ReduceOp::kBor) return combining<uint8_t, kOr>(set);
  if (op == ReduceOp::kBxor) return combining<uint8_t, kXor>(set);
  return nullptr;
}

CombineFn for_bool(ReduceOp op, InstructionSet set) {
  if (op == ReduceOp::kSum || op == ReduceOp::kMax) return for_bits(ReduceOp::kBor, set);
  if (op == ReduceOp::kProduct || op == ReduceOp::kMin) return for_bits(ReduceOp::kBand, set);
  return for_bits(op, set);
}

template <typename T, typename Arithmetic = T>
CombineFn for_ordered(ReduceOp op, InstructionSet set) {
  if (op == ReduceOp::kSum || op == ReduceOp::kAvg) return combining<Arithmetic, kAdd>(set);
  if (op == ReduceOp::kProduct) return combining<Arithmetic, kMultiply>(set);
  if (op == ReduceOp::kMin) return combining<T, kLeast>(set);
  if (op == ReduceOp::kMax) return combining<T, kGreatest>(set);
  return nullptr;
}

template <typename T>
CombineFn for_integer(ReduceOp op, InstructionSet set) {
  const CombineFn ordered = for_ordered<T, std::make_unsigned_t<T>>(op, set);
  return ordered != nullptr ? ordered : for_bits(op, set);
}

template <typename T>
CombineFn for_float(ReduceOp op, InstructionSet set) {
  if (op != ReduceOp::kSum && op != ReduceOp::kAvg) return for_ordered<T>(op, set);
  return compiled<CombineFn, Ahead<Combine<T, kAdd>>>(set);
}

template <typename T>
CombineFn for_complex(ReduceOp op, InstructionSet set) {
  if (op == ReduceOp::kProduct) {
    // No AVX-512: there GCC 12 fuses the multiply and add, whatever -ffp-contract says.
    using Loop = Combine<Complex<T>, kMultiply>;
#ifdef __x86_64__
    if (set != InstructionSet::kBaseline) return &avx2<Loop>;
#endif
    return &baseline<Loop>;
  }
  return op == ReduceOp::kSum || op == ReduceOp::kAvg ? combining<T, kAdd>(set) : nullptr;
}

CombineFn choose(Element element, ReduceOp op, InstructionSet set) {
  switch (element) {
    case Element::kOpaque:
      return nullptr;
    case Element::kBool:
      return for_bool(op, set);
    case Element::kInt8:
      return for_integer<int8_t>(op, set);
    case Element::kInt16:
      return for_integer<int16_t>(op, set);
    case Element::kInt32:
      return for_integer<int32_t>(op, set);
    case Element::kInt64:
      return for_integer<int64_t>(op, set);
    case Element::kUint8:
      return for_integer<uint8_t>(op, set);
    case Element::kUint16:
      return for_integer<uint16_t>(op, set);
    case Element::kUint32:
      return for_integer<uint32_t>(op, set);
    case Element::kUint64:
      return for_integer<uint64_t>(op, set);
    case Element::kFloat64:
      return for_float<double>(op, set);
    case Element::kComplex32:
    case Element::kComplex64:
      return for_complex<float>(op, set);
    case Element::kComplex128:
      return for_complex<double>(op, set);
    default:
      return for_float<float>(op, set);
  }
}

Reducer::DivideFn divider(Element element, InstructionSet set) {
  switch (element) {
    case Element::kInt8:
      return divide_integers<int8_t>;
    case Element::kInt16:
      return divide_integers<int16_t>;
    case Element::kInt32:
      return divide_integers<int32_t>;
    case Element::kInt64:
      return divide_integers<int64_t>;
    case Element::kUint8:
      return divide_integers<uint8_t>;
    case Element::kUint16:
      return divide_integers<uint16_t>;
    case Element::kUint32:
      return divide_integers<uint32_t>;
    case Element::kUint64:
      return divide_integers<uint64_t>;
    case Element::kFloat64:
    case Element::kComplex128:
      return compiled<Reducer::DivideFn, Divide<double>>(set);
    default:
      return compiled<Reducer::DivideFn, Divide<float>>(set);
  }
}

CombineFn narrow_sum(Element element, InstructionSet set) {
  if (element == Element::kBfloat16) return compiled<CombineFn, Ahead<AddBfloat16>>(set);
#ifdef __x86_64__
  if (element == Element::kFloat16 && set == InstructionSet::kAvx512) return add_f16_avx512;
  if (element == Element::kFloat16 && set != InstructionSet::kBaseline) return add_f16c;
#endif
  return nullptr;
}

}  // namespace

std::string_view name_of(ReduceOp op) {
  static constexpr std::array<std::string_view, kReduceOpCount> kNames = {
      "sum", "avg", "product", "min", "max", "band", "bor", "bxor"};
  return kNames.at(static_cast<size_t>(op));
}

Reducer::Reducer(const DType& dtype, ReduceOp op, InstructionSet set)
    : combine_(choose(dtype.element, op, set)), codec_(Codec::of(dtype.element, set)), op_(op) {
  if (combine_ == nullptr) {
    refuse("op \"" + std::string(name_of(op)) + "\" is not defined for " + std::string(dtype.name) +
           ". Use another op, or convert the tensor first.");
  }
  if (op == ReduceOp::kAvg) divide_ = divider(dtype.element, set);
  if (op == ReduceOp::kSum) combine_narrow_ = narrow_sum(dtype.element, set);
}

Reducer Reducer::in_float() const {
  Reducer wide = *this;
  wide.codec_.reset();
  return wide;
}

Reducer Reducer::dividing_by(double divisor) const {
  Reducer other = *this;
  other.divisor_ = divisor;
  return other;
}

void Reducer::operator()(std::byte* out, std::span<const std::byte* const> operands,
                         size_t bytes) const {
  double divisor = divisor_ > 0 ? divisor_ : static_cast<double>(operands.size());
  if (divide_ == nullptr) divisor = 1;
  if (operands.size() == 1 && divisor == 1) {
    if (out != operands[0]) std::memcpy(out, operands[0], bytes);
    return;
  }
  const CombineFn at_once = codec_ ? combine_narrow_ : combine_;
  if (operands.size() == 2 && divisor == 1 && at_once != nullptr) {
    return at_once(out, operands[0], operands[1], bytes);
  }
  if (codec_) return reduce_in_float(*codec_, out, operands, bytes, divisor);
  Block partial;
  for (size_t at = 0; at < bytes; at += kBlockBytes) {
    const size_t length = std::min(kBlockBytes, bytes - at);
    const std::byte* so_far = operands[0] + at;
    if (operands.size() == 1) std::memmove(out + at, so_far, length);
    for (size_t rank = 1; rank < operands.size(); ++rank) {
      std::byte* next = rank + 1 == operands.size() ? out + at : partial.bytes.data();
      combine_(next, so_far, operands[rank] + at, length);
      so_far = next;
    }
    if (divisor != 1) divide_(out + at, length, divisor);
  }
}

void Reducer::reduce_in_float(const Codec& codec, std::byte* out,
                              std::span<const std::byte* const> operands, size_t bytes,
                              double divisor) const {
  Block partial_block;
  Block term_block;
  std::byte* partial = partial_block.bytes.data();
  std::byte* operand = term_block.bytes.data();
  const size_t step = codec.bytes_for(codec.whole_units(kBlockBytes / sizeof(float)));
  for (size_t at = 0; at < bytes; at += step) {
    const size_t count = codec.floats_in(std::min(step, bytes - at));
    codec.decode(partial, operands[0] + at, count);
    for (const std::byte* narrow_term : operands.subspan(1)) {
      codec.decode(operand, narrow_term + at, count);
      combine_(partial, partial, operand, count * sizeof(float));
    }
    if (divisor != 1) divide_(partial, count * sizeof(float), divisor);
    codec.encode(out + at, partial, count);
  }
}

}  // namespace pgsdk
