#pragma once

#include <optional>
#include <string>

#include "core/array.h"
#include "core/operation.h"

namespace pgsdk {

// A send or a recv of one array. The constructor refuses bad arguments.
class Transfer final : public Operation {
 public:
  static constexpr int kAnyPeer = -1;

  // A recv with no peer takes from any.
  Transfer(Type type, Place place, Array array, std::optional<int64_t> peer, int64_t tag);

  std::string describe() const override;
  Summary summary() const override {
    return {type == Type::kSend ? "send" : "recv", &array, array.bytes};
  }

  const Array array;
  const int32_t tag;
  int peer;  // of a recv from any rank, set by the match
  Cursor cursor;
};

}  // namespace pgsdk
