#include "core/transfer.h"

#include "core/overlap.h"

namespace pgsdk {

Transfer::Transfer(Type type, Place place, Array array, std::optional<int64_t> peer, int64_t tag)
    : Operation(type, place),
      array(std::move(array)),
      tag(static_cast<int32_t>(tag)),
      peer(static_cast<int>(peer.value_or(kAnyPeer))),
      cursor(this->array) {
  const char* role = type == Type::kSend ? "dst" : "src";
  if (peer) place.check(role, *peer);
  if (peer == place.rank || place.size == 1) {
    refuse(std::string(role) + " must be another rank: a rank cannot send to itself.");
  }
  if (tag < 0 || tag > INT32_MAX) {
    refuse("tag is " + std::to_string(tag) + ", but must be from 0 to " +
           std::to_string(INT32_MAX) + ".");
  }
  if (type == Type::kRecv && overlaps({&this->array, 1})) {
    refuse("the output overlaps itself, so the result would be undefined. Pass a copy.");
  }
}

std::string Transfer::describe() const {
  const bool sending = type == Type::kSend;
  return (sending ? "send(" : "recv(") + array.describe() + (sending ? ", dst=" : ", src=") +
         (peer == kAnyPeer ? "None" : std::to_string(peer)) + ", tag=" + std::to_string(tag) + ")";
}

}  // namespace pgsdk
