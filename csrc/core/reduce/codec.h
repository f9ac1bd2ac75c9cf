#pragma once

#include <cstddef>
#include <optional>

#include "core/memory/array.h"
#include "core/reduce/instruction_set.h"

namespace pgsdk {

// Converts between float32 and a shorter form: a narrow float, or blocks of scaled int8.
class Codec {
 public:
  using Function = void (*)(std::byte* out, const std::byte* in, size_t floats);

  // There is none if `element` is not a short form of float32.
  static std::optional<Codec> of(Element element, InstructionSet set = best_instruction_set());

  size_t bytes_for(size_t floats) const {
    return (floats + unit_floats_ - 1) / unit_floats_ * unit_bytes_;
  }
  size_t floats_in(size_t bytes) const { return bytes / unit_bytes_ * unit_floats_; }
  // The most floats, up to `floats`, after which the short form can be cut.
  size_t whole_units(size_t floats) const { return floats / unit_floats_ * unit_floats_; }

  Function encode = nullptr;
  Function decode = nullptr;

 private:
  template <typename Format>
  static Codec of_float(InstructionSet set);

  size_t unit_floats_ = 1;
  size_t unit_bytes_ = 0;
};

}  // namespace pgsdk
