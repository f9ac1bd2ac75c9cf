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
  // Objects have the tags below zero: first the legs of collectives' deliveries, and then objects.
  static int32_t leg_tag(int origin) { return -1 - origin; }
  static bool is_leg(int32_t tag) { return tag < 0 && tag >= -kMaxRanks; }
  static int32_t object_tag(int64_t tag);

  // A recv with no peer takes from any.
  Transfer(Type type, Place place, Array array, std::optional<int64_t> peer, int64_t tag);
  Transfer(Type type, Place place, std::shared_ptr<SerializedObject> object,
           std::optional<int64_t> peer, int32_t tag);

  std::string describe() const override;
  Summary summary() const override;
  Sides sides() override;
  void renew() override;
  // Takes a recv's next bytes. True if they were the last.
  bool take(Bytes bytes);
  // Goes on with the message that `other`, a recv of the same layout, has got some or all of.
  void take_over(const Transfer& other);
  bool has_all() const { return object ? object->complete() : cursor.remaining() == 0; }

  Array array;  // empty for a serialized object
  std::shared_ptr<SerializedObject> object;
  const int32_t tag;
  int peer;  // of a recv from any rank, set by the match
  Cursor cursor;
  size_t pending_index = 0;    // in the P2P engine's list
  int64_t place_in_queue = 0;  // of a recv that waits for its send
  uint64_t offer = 0;          // that a recv has accepted
  bool offered = false;        // a send
  bool accepted = false;       // a send, by its recv
  bool copied_aside = false;   // a send, whose tensor a later operation writes
  bool in_company = false;     // other transfers were pending when a send began
  bool lent = false;           // the peer reads some of a send where it lies
  bool spoiled = false;  // a recv's sender has taken back some of what it lent, and has failed

 private:
  void list_own_accesses(Accesses& accesses) const override;
  void check_peer(Place place, std::optional<int64_t> other) const;

  const int asked_peer_ = peer;
};

}  // namespace pgsdk
