#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/memory/array.h"
#include "core/p2p/match_queue.h"
#include "core/protocol/operation.h"
#include "core/protocol/serialized_object.h"

namespace pgsdk {

// A send or a recv of one array, or of one serialized object. The constructor refuses bad
// arguments.
class Transfer final : public Operation {
 public:
  static constexpr int kAnyPeer = pgsdk::kAnyPeer;
  // Objects use the tags below zero: first come the hops of an `ObjectExchange`, and then the tags
  // of `send_object`.
  static int32_t hop_tag(int origin) { return -1 - origin; }
  static bool is_hop(int32_t tag) { return tag < 0 && tag >= -kMaxRanks; }
  static int32_t object_tag(int64_t tag);

  // A recv with no peer takes a send from any rank.
  Transfer(Type type, Membership membership, Array array, std::optional<int64_t> peer, int64_t tag);
  Transfer(Type type, Membership membership, std::shared_ptr<SerializedObject> object,
           std::optional<int64_t> peer, int32_t tag);

  std::string describe() const override;
  Summary summary() const override;
  Sides sides() override;
  void renew() override;
  // Takes a recv's next bytes. Returns true if they were the last.
  bool take(Bytes bytes);
  // Takes over the message that `other`, a recv with the same layout, has received some or all of.
  void take_over(const Transfer& other);
  bool has_all() const { return object ? object->complete() : cursor.remaining() == 0; }

  Array array;  // It is empty if the transfer carries an object.
  std::shared_ptr<SerializedObject> object;
  const int32_t tag;
  int peer;  // In a recv from any rank, the match sets this.
  Cursor cursor;
  size_t pending_index = 0;    // Its index in the P2P engine's list.
  int64_t queue_position = 0;  // Where a recv waits for its send.
  uint64_t offer = 0;          // The id of the offer that a recv has accepted.
  bool offered = false;        // The send has been offered.
  bool accepted = false;       // A recv has accepted the send.
  bool in_bulk = false;        // That recv has room for chunks that are over its link's buffers.
  bool copied_aside = false;   // The send reads a copy, as a later operation writes its tensor.
  bool concurrent = false;     // Other transfers were pending when the send began.
  bool exposed = false;        // The peer reads some of the send where it lies.
  bool revoked = false;  // The recv's sender has failed, and has revoked memory that it exposed.

 private:
  void list_own_accesses(Accesses& accesses) const override;
  void check_peer(Membership membership, std::optional<int64_t> other) const;

  const int asked_peer_ = peer;
};

}  // namespace pgsdk
