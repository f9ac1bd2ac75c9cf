#include "core/p2p/transfer.h"

#include <array>

#include "core/memory/overlap.h"

namespace pgsdk {
namespace {

constexpr int32_t kFirstObjectTag = -1 - kMaxRanks;
constexpr int32_t kMaxObjectTag = (1 << 30) - 1;

void check_tag(int64_t tag, int32_t limit) {
  if (tag >= 0 && tag <= limit) return;
  refuse("tag is " + std::to_string(tag) + ", but must be from 0 to " + std::to_string(limit) +
         ".");
}

}  // namespace

int32_t Transfer::object_tag(int64_t tag) {
  check_tag(tag, kMaxObjectTag);
  return kFirstObjectTag - static_cast<int32_t>(tag);
}

Transfer::Transfer(Type type, Membership membership, Array array, std::optional<int64_t> peer,
                   int64_t tag)
    : Operation(type, membership),
      array(std::move(array)),
      tag(static_cast<int32_t>(tag)),
      peer(static_cast<int>(peer.value_or(kAnyPeer))),
      cursor(this->array) {
  check_peer(membership, peer);
  check_tag(tag, INT32_MAX);
  if (type == Type::kRecv && overlaps({&this->array, 1})) {
    refuse("the output overlaps itself, so the result would be undefined. Pass a copy.");
  }
}

Transfer::Transfer(Type type, Membership membership, std::shared_ptr<SerializedObject> object,
                   std::optional<int64_t> peer, int32_t tag)
    : Operation(type, membership),
      array(nullptr, DType{Element::kOpaque, 1, "object"}, std::array<int64_t, 1>{}),
      object(std::move(object)),
      tag(tag),
      peer(static_cast<int>(peer.value_or(kAnyPeer))),
      cursor(type == Type::kSend ? this->object->wire() : Cursor()) {
  check_peer(membership, peer);
}

void Transfer::check_peer(Membership membership, std::optional<int64_t> other) const {
  const char* role = type == Type::kSend ? "dst" : "src";
  if (other) membership.check(role, *other);
  if (other == membership.rank || membership.size == 1) {
    refuse(std::string(role) + " must be another rank: a rank cannot send to itself.");
  }
}

std::string Transfer::describe() const {
  if (is_hop(tag)) return "the transfer of an object";
  const std::string name = type == Type::kSend ? "send" : "recv";
  const std::string other = std::string(type == Type::kSend ? "dst=" : "src=") +
                            (peer == kAnyPeer ? "None" : std::to_string(peer));
  if (object)
    return name + "_object(" + other + ", tag=" + std::to_string(kFirstObjectTag - tag) + ")";
  return name + "(" + array.describe() + ", " + other + ", tag=" + std::to_string(tag) + ")";
}

Summary Transfer::summary() const {
  const bool sending = type == Type::kSend;
  if (!object) return {sending ? "send" : "recv", &array, array.bytes};
  return {sending ? "send_object" : "recv_object", nullptr,
          sending || done() ? object->bytes() : 0};
}

Sides Transfer::sides() {
  if (object) return {};
  return type == Type::kSend ? Sides{{}, {&array, 1}} : Sides{{&array, 1}, {}};
}

void Transfer::list_own_accesses(Accesses& accesses) const {
  if (!object) return add_accesses({&array, 1}, type == Type::kRecv, accesses);
  if (type == Type::kSend) add_accesses(object->arrays(), false, accesses);
}

void Transfer::renew() {
  Operation::renew();
  peer = asked_peer_;
  cursor = Cursor(array);
  offered = accepted = copied_aside = concurrent = exposed = false;
}

bool Transfer::take(Bytes bytes) {
  object ? object->write(peer, bytes) : cursor.write(bytes);
  return has_all();
}

void Transfer::take_over(const Transfer& other) {
  Cursor arrived(&other.array, 0, other.array.bytes - other.cursor.remaining());
  std::vector<std::byte> scratch(std::min(arrived.remaining(), kMaxChunk));
  while (arrived.remaining() > 0) {
    cursor.write(arrived.read(std::min(arrived.remaining(), kMaxChunk), scratch.data()));
  }
  object = other.object;
  peer = other.peer;
  offer = other.offer;
  revoked = other.revoked;
}

}  // namespace pgsdk
