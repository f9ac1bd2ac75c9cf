#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "core/array.h"

namespace pgsdk {

enum class ReduceOp : uint8_t { kSum, kAvg, kProduct, kMin, kMax, kBand, kBor, kBxor };
inline constexpr int kReduceOpCount = 8;

std::string_view name_of(ReduceOp op);

enum class InstructionSet : uint8_t { kBaseline, kAvx2, kAvx512 };

InstructionSet best_instruction_set();

// Combines one term from each rank, in rank order, so that the bits of a result depend on nothing
// but the terms. Floats of under 32 bits are combined as float32 and rounded once.
class Reducer {
 public:
  // Refuses an op that the dtype lacks.
  Reducer(const DType& dtype, ReduceOp op, InstructionSet set = best_instruction_set());

  // `out` may be one of the terms.
  void operator()(std::byte* out, std::span<const std::byte* const> terms, size_t bytes) const;

  using CombineFn = void (*)(std::byte*, const std::byte*, const std::byte*, size_t);
  using ConvertFn = void (*)(std::byte*, const std::byte*, size_t);
  using DivideFn = void (*)(std::byte*, size_t, size_t);

 private:
  template <typename Format>
  void convert_with(InstructionSet set);
  void reduce_in_float(std::byte* out, std::span<const std::byte* const> terms, size_t bytes) const;

  CombineFn combine_ = nullptr;
  DivideFn divide_ = nullptr;
  ConvertFn widen_ = nullptr;
  ConvertFn narrow_ = nullptr;
  size_t narrow_size_ = 0;
};

}  // namespace pgsdk
