#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "core/memory/array.h"
#include "core/reduce/codec.h"

namespace pgsdk {

enum class ReduceOp : uint8_t { kSum, kAvg, kProduct, kMin, kMax, kBand, kBor, kBxor };
inline constexpr int kReduceOpCount = 8;

std::string_view name_of(ReduceOp op);

// Combines one operand from each rank, in order, so that the bits of a result depend only on the
// operands. Floats of under 32 bits are combined as float32 and rounded once. An average of
// integers is their sum, which may wrap, divided and rounded toward zero.
class Reducer {
 public:
  // Refuses an op that the dtype lacks.
  Reducer(const DType& dtype, ReduceOp op, InstructionSet set = best_instruction_set());

  // `out` may be one of the operands.
  void operator()(std::byte* out, std::span<const std::byte* const> operands, size_t bytes) const;

  ReduceOp op() const { return op_; }
  // The codec that turns its operands into float32, if they are narrower.
  const std::optional<Codec>& codec() const { return codec_; }
  // The reducer for operands that have been through the codec already.
  Reducer in_float() const;
  // The same reducer, but its average divides by `divisor` and not by the number of operands.
  Reducer dividing_by(double divisor) const;

  using CombineFn = void (*)(std::byte*, const std::byte*, const std::byte*, size_t);
  using DivideFn = void (*)(std::byte*, size_t, double);

 private:
  void reduce_in_float(const Codec& codec, std::byte* out,
                       std::span<const std::byte* const> operands, size_t bytes,
                       double divisor) const;

  CombineFn combine_ = nullptr;
  CombineFn combine_narrow_ = nullptr;  // It combines two narrow operands in one pass.
  DivideFn divide_ = nullptr;
  std::optional<Codec> codec_;
  double divisor_ = 0;
  ReduceOp op_;
};

}  // namespace pgsdk
